"""Write a model as C source, and check its answers against PyTorch's."""

import argparse

import castiron
from castiron._cli.compile import add_model_arguments, compile_options
from castiron._export import FORMATS
from castiron._export.folder import check_replaceable
from castiron.llm._contents import is_language_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--to", choices=FORMATS, required=True)
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="a new folder")
    parser.add_argument("--name", help="starts the names in the C (default: the folder's name)")
    add_model_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    if not is_language_model(options.source):
        open(options.source, "rb").close()  # a mistyped name should not wait for torch's import
    check_replaceable(options.output)
    castiron.export(
        **compile_options(options), to=options.to, path=options.output, name=options.name
    )
