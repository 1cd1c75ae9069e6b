"""Write a model as C, an ES module, ONNX or an ExecuTorch program, and check its answers."""

import argparse

import castiron
from castiron._cli.compile import add_model_arguments, compile_options
from castiron._cli.options import check_output
from castiron._driver.export import FORMATS
from castiron._interop.c.folder import check_replaceable
from castiron._interop.pte import BACKENDS
from castiron._support.hub import is_hub_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--to", choices=FORMATS, required=True)
    parser.add_argument(
        "-o", "--output", metavar="OUT", required=True, help="a file; for c and web, a new folder"
    )
    parser.add_argument("--name", help="for c: starts its names (default: the folder's name)")
    parser.add_argument("--backend", choices=BACKENDS, help="for pte (default: xnnpack)")
    parser.add_argument("--etrecord", metavar="FILE", help="for pte: write its ETRecord too")
    add_model_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    if not is_hub_source(options.source):
        open(options.source, "rb").close()  # a mistyped name should not wait for torch's import
    if options.to in ("c", "web"):
        check_replaceable(options.output)
    else:
        inputs = [options.source, options.calibration, *(options.example or ())]
        for output in filter(None, [options.output, options.etrecord]):
            check_output(output, filter(None, inputs))
    castiron.export(
        **compile_options(options),
        to=options.to,
        path=options.output,
        name=options.name,
        backend=options.backend,
        etrecord=options.etrecord,
    )
