"""Time the reference models with the portable calling convention, and with Linux's own."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import castiron
from benchmarks.models import MODELS
from castiron._backends.cpu.toolchain import convention
from harness.cli import add_output_options, publish
from harness.markdown import table
from harness.timing import medians

_ROUNDS, _TURN_SECONDS = 8, 0.03


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.convention", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=5, help="of timing, for each model")
    parser.add_argument("--files", type=Path, help="keep the compiled files in this folder")
    add_output_options(parser)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.files or Path(scratch)
        results = {name: _ratio(name, folder, options.seconds) for name in options.models}
    results["geometric mean"] = statistics.geometric_mean(results.values())
    rows = [[name, f"{ratio:.3f}"] for name, ratio in results.items()]
    publish(options, [table(["model", "portable time / Linux's"], rows)], results)


def _ratio(name: str, folder: Path, seconds: float) -> float:
    portable, own = (folder / f"{name}-{kind}.iron" for kind in ("portable", "linux"))
    reference = MODELS[name]
    if not own.exists():
        model, given = reference.build(), reference.inputs()
        build = partial(castiron.compile, model, given, outputs=reference.outputs, verify=False)
        build().save(portable)
        with mock.patch.object(convention, "clang_flags", lambda _: ["-fomit-frame-pointer"]):
            build().save(own)
    arrays = [x.numpy() for x in reference.inputs()]
    calls = [partial(castiron.load(path, threads=1), *arrays) for path in (portable, own)]
    ours, theirs = medians(calls, _TURN_SECONDS, _ROUNDS, seconds)
    return ours / theirs


if __name__ == "__main__":
    main()
