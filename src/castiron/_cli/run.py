"""Run a .iron file once."""

import argparse

from castiron._cli.arrays import INPUTS_HELP, read_inputs, write_npy, write_npz
from castiron._cli.options import add_program_arguments, check_output, open_program
from castiron._errors import InputError
from castiron._program import describe, run_ports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser, INPUTS_HELP)
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT.npz",
        required=True,
        help="gets the outputs by name; a .npy if there is only one",
    )


def execute(options: argparse.Namespace) -> None:
    check_output(options.output, [options.file, *options.inputs])
    program = open_program(options)
    method = describe(program).method
    names = [port.name for port in method.outputs]
    wants_npy = options.output.endswith(".npy")
    if wants_npy and len(names) != 1:
        raise InputError(
            f"{options.output}: a .npy holds one array, and {method.name} returns {len(names)}; "
            "name a .npz"
        )

    outputs = run_ports(program, read_inputs(options.inputs, method))
    if wants_npy:
        write_npy(options.output, outputs[0])
    else:
        write_npz(options.output, dict(zip(names, outputs, strict=True)))
