"""Compile a .pt2 or TorchScript file into a .iron file, and check its answers against PyTorch's."""

import argparse

import castiron
from castiron._cli.arrays import read_array
from castiron._cli.options import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="MODEL.pt2", help="from torch.export.save; loading it can run its pickles"
    )
    parser.add_argument(
        "--example",
        action="append",
        metavar="X.npy",
        help="an example input, which TorchScript needs; repeat it for each, in order",
    )
    parser.add_argument("-o", "--output", metavar="OUT.iron", required=True)
    parser.add_argument(
        "--target",
        action="append",
        metavar="T",
        help="as x86_64-v3; repeat it to put several in one file (default: native)",
    )
    parser.add_argument(
        "--outputs", action="append", metavar="NAME", help="keep only this result; may be repeated"
    )
    parser.add_argument(
        "--strict-math", action="store_true", help="use no Winograd, and keep denormals"
    )
    parser.add_argument(
        "--no-verify", action="store_false", dest="verify", help="skip the check against PyTorch"
    )


def execute(options: argparse.Namespace) -> None:
    with open(options.source, "rb"):  # a mistyped name should not wait for torch to be imported
        check_output(options.output, [options.source, *(options.example or ())])
    program = castiron.compile(
        options.source,
        options.example and tuple(map(read_array, options.example)),
        outputs=options.outputs,
        target=options.target or "native",
        strict_math=options.strict_math,
        verify=options.verify,
    )
    program.save(options.output)
