"""Check the CUDA target on a GPU, and race it against PyTorch, from files prepared elsewhere."""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path

from gpu_check import packages

_STAGES = ("primitives", "kernels", "startup", "models", "race")


def main(arguments: list[str] | None = None) -> int:
    options = (parser := _parser()).parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="castiron-gpu-check-") as scratch:
        return options.command(parser, options, Path(scratch))


def _prepare(parser: argparse.ArgumentParser, options: argparse.Namespace, _: Path) -> int:
    from gpu_check.cases import CASES
    from gpu_check.manifest import Manifest
    from gpu_check.models import MODELS, REFERENCE_MODELS
    from gpu_check.prepare import prepare

    if options.folder.exists() and any(options.folder.iterdir()):
        parser.error(f"{options.folder} is not empty")
    cases = _chosen(parser, options.cases, list(CASES))
    models = _chosen(parser, options.models, list(MODELS), REFERENCE_MODELS)
    manifest = Manifest(cases, models, options.batches or [1, 16], options.precision, {})
    logging.disable(logging.WARNING)  # each compile would report its float16
    try:
        return not prepare(options.folder, manifest, options.emulated)
    finally:
        logging.disable(logging.NOTSET)


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace, scratch: Path) -> int:
    deadline = time.monotonic() + options.seconds
    if not (options.folder / packages.FILE).exists():
        parser.error(f"{options.folder} was not made by `python -m gpu_check prepare`")
    # The folder's castiron is the one that matches its programs, and may be the only one here.
    packages.unpack(options.folder, scratch / "site")
    sys.path.insert(0, str(scratch / "site"))
    from gpu_check.manifest import Manifest
    from gpu_check.run import Run

    held = Manifest.load(options.folder)
    chosen = Manifest(
        _chosen(parser, options.cases, held.cases),
        _chosen(parser, options.models, held.models),
        _chosen(parser, options.batches, held.batches),
        held.precision,
        held.failures,
    )
    results = options.results or options.folder / "results"
    with Run(options.folder, chosen, scratch, results, deadline) as run:
        return not run.all(options.stages)


def _emulate(parser: argparse.ArgumentParser, options: argparse.Namespace, scratch: Path) -> int:
    options.folder = scratch / "prepared"
    _prepare(parser, options, scratch)
    return _run(parser, options, scratch)


def _chosen(parser: argparse.ArgumentParser, given: list | None, known: list, default=None) -> list:
    if unknown := [x for x in given or () if x not in known]:
        parser.error(f"there is no {unknown[0]!r}; choose from: {', '.join(map(str, known))}")
    return (default or known) if given is None else given


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m gpu_check", description=__doc__)
    commands = parser.add_subparsers(required=True)
    prepare = commands.add_parser("prepare", help="compile into FOLDER, on a machine with no GPU")
    run = commands.add_parser("run", help="check and race what FOLDER holds")
    emulate = commands.add_parser("emulate", help="check the reference models in the emulator")
    for each in (prepare, run):
        each.add_argument("folder", type=Path, metavar="FOLDER")
    for each in (prepare, run, emulate):
        each.add_argument("--cases", nargs="*", metavar="NAME", help="only these kernel cases")
        each.add_argument("--models", nargs="*", metavar="NAME", help="only these models")
        each.add_argument("--batches", nargs="+", type=int, metavar="N", help="only these batches")
    for each in (run, emulate):
        each.add_argument("--results", type=Path, metavar="FOLDER", help="where they are saved")
        each.add_argument("--seconds", type=float, help="the time limit of the whole run")
    run.add_argument("--stages", nargs="+", choices=_STAGES, default=_STAGES, help="only these")
    prepare.add_argument("--emulated", action="store_true", help="for a rehearsal with no GPU")
    emulate.add_argument("--precision", choices=("float16", "float32"), help="of the models")
    prepare.set_defaults(command=_prepare, precision="float16")
    run.set_defaults(command=_run, seconds=540)
    emulate.set_defaults(
        command=_emulate,
        cases=[],
        batches=[1],
        precision="float16",
        results=Path("build/gpu_check"),
        seconds=4 * 3600,
        stages=("kernels", "models"),
        emulated=True,
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
