"""When `scripts/install` runs pip, with a stand-in for the environment's Python."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_it_installs_again_only_after_a_copy_has_replaced_the_editable_install(
    tmp_path: Path,
) -> None:
    def write(name: str, text: str = "") -> None:
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def runs_pip() -> bool:
        command = [str(tmp_path / "scripts/install"), "compile"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return "-m pip install" in done.stderr

    for name in ("building.py", "a.c", "a.so", "runner/a.c", "packaging/a.pc"):
        write(f"src/castiron/_runtime/{name}")
    for name in ("pyproject.toml", "hatch_build.py", "scripts/install", ".venv/bin/pip"):
        write(name)
    write(".venv/bin/python", '#!/bin/sh\necho "$@"\n')
    shutil.copy(ROOT / "scripts/install", tmp_path / "scripts/install")

    assert runs_pip()
    assert not runs_pip()
    write(".venv/lib/python3.11/site-packages/castiron/__init__.py")
    assert runs_pip()
