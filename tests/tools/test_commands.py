"""Every measuring tool starts as a command, and explains its options."""

import contextlib
import io
import runpy
import sys
from pathlib import Path

import pytest

from harness.process import Worker

ROOT = Path(__file__).parents[2]
# Other commands start these, with arguments that are not for people.
INTERNAL = {"benchmarks.first_result", "replay.dump"}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__main__")
    for tool in ("benchmarks", "conformance", "gpu_check", "replay", "sweep")
    for path in (ROOT / tool).rglob("*.py")
    if '__name__ == "__main__"' in path.read_text()
}


def run_as_main(module, *arguments):
    sys.argv[1:] = arguments
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as end:
            return end.code, output.getvalue()
    return None, output.getvalue()


@pytest.fixture(scope="module")
def worker():
    """One for all, to share the imports. Conformance's would change torch's settings here."""
    with Worker() as worker:
        yield worker


@pytest.mark.parametrize("module", sorted(MODULES - INTERNAL))
def test_help(worker, module):
    status, output = worker.call(run_as_main, module, "--help")
    assert status == 0 and f"usage: python -m {module} " in output


@pytest.mark.parametrize(
    "command",
    [
        "benchmarks.onnx_files nothing",
        "benchmarks.qnn nothing",
        "conformance nothing",
        "conformance abs --dtype nothing",
        "gpu_check run nothing",
        pytest.param("sweep nothing", marks=pytest.mark.slow),
    ],
)
def test_an_unknown_name_is_a_usage_error(worker, command):
    status, output = worker.call(run_as_main, *command.split())
    assert status == 2 and "error: " in output
