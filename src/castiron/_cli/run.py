"""Run a .iron file once."""

import argparse
import os
from collections.abc import Collection, Sequence

import numpy as np

from castiron._cli.options import add_program_arguments, check_output, open_program
from castiron._format.bundle import Port
from castiron._runtime.array_files import INPUTS_HELP, read_inputs, write_npy, write_npz
from castiron._runtime.program import describe, run_ports
from castiron._support.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser, INPUTS_HELP)
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT.npz",
        required=True,
        help="gets the outputs by name; a .npy if there is only one",
    )
    parser.add_argument(
        "--written-inputs", metavar="AFTER.npz", help="gets the inputs that the model changes"
    )


def execute(options: argparse.Namespace) -> None:
    check_output(options.output, [options.file, *options.inputs])
    if options.written_inputs:
        check_output(options.written_inputs, [options.file, *options.inputs])
        if os.path.realpath(options.written_inputs) == os.path.realpath(options.output):
            raise InputError(f"{options.output}: -o and --written-inputs need a file each")
    program = open_program(options)
    method = describe(program).method
    _check_room(options.output, method.outputs, f"{method.name} returns")
    written = {place: port for place, port in enumerate(method.inputs) if port.written}
    if options.written_inputs:
        _check_room(options.written_inputs, written.values(), f"{method.name} changes")

    inputs = read_inputs(options.inputs, method)
    _save(options.output, method.outputs, run_ports(program, inputs))
    if options.written_inputs:
        _save(options.written_inputs, written.values(), [inputs[place] for place in written])


def _check_room(path: str, ports: Collection[Port], method_does: str) -> None:
    if path.endswith(".npy") and len(ports) != 1:
        raise InputError(
            f"{path}: a .npy holds one array, and {method_does} {len(ports)}; name a .npz"
        )


def _save(path: str, ports: Collection[Port], arrays: Sequence[np.ndarray]) -> None:
    if path.endswith(".npy"):
        write_npy(path, arrays[0])
    else:
        write_npz(path, {port.name: array for port, array in zip(ports, arrays, strict=True)})
