"""Compile a fixed set of models at two commits, and compare their C, machine code and weights."""

import argparse
import filecmp
import os
import sys
import tempfile
from pathlib import Path

from harness.cli import exit_on_child_error, progress
from harness.process import run

_ROOT = Path(__file__).parent.parent
_DUMPS = _ROOT / "build" / "replay"


@exit_on_child_error()
def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m replay", description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit (default: HEAD)")
    parser.add_argument("new", nargs="?", help="a commit (default: the working tree)")
    parser.add_argument("--only", default="", help="models whose name contains this")
    options = parser.parse_args()
    old, new = (_dumped(commit, options.only) for commit in (options.old, options.new))
    return report(old, new, options.only)


def report(old: Path, new: Path, only: str = "") -> int:
    """Prints what differs. Returns 1 if that is more than the text of the C."""
    models = sorted({x.name for side in (old, new) for x in side.iterdir() if only in x.name})
    changed = 0
    for model in models:
        files = {x.relative_to(side) for side in (old, new) for x in (side / model).rglob("*.*")}
        _, *unequal = filecmp.cmpfiles(old, new, map(str, sorted(files)), shallow=False)
        if names := [Path(name) for each in unequal for name in each]:
            results = [x.name for x in names if x.suffix not in (".c", ".h")]
            changed += bool(results)
            print(f"{model}: {', '.join(results) or 'only the text of the C'}")
    print(f"{changed} of {len(models)} differ in code or weights. See: diff -r {old} {new}")
    return int(changed > 0)


def _dumped(commit: str | None, only: str) -> Path:
    """A commit's dumps are kept, so that it is compiled once."""
    if commit is None:
        return _dump(_ROOT, _DUMPS / "working-tree", only, "--again")
    found = run("git", "-C", _ROOT, "rev-parse", "--short", "--verify", f"{commit}^{{commit}}")
    name = found.output.split()[-1]
    with tempfile.TemporaryDirectory() as checkout:
        run("git", "-C", _ROOT, "archive", f"--output={checkout}/tree.tar", name)
        run("tar", "-C", checkout, "-xf", f"{checkout}/tree.tar")
        run(sys.executable, f"{checkout}/hatch_build.py")
        return _dump(Path(checkout), _DUMPS / name, only)


def _dump(checkout: Path, folder: Path, only: str, *flags: str) -> Path:
    progress(f"compiling into {folder}")
    paths = {"PYTHONPATH": os.pathsep.join(map(str, (checkout / "src", _ROOT)))}
    run(sys.executable, "-m", "replay.dump", folder, only, *flags, environment=paths)
    return folder


if __name__ == "__main__":
    sys.exit(main())
