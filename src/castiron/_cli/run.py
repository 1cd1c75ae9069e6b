"""Run a .iron file once, and print or save its outputs."""

import argparse
import os
from collections.abc import Collection, Sequence

import numpy as np

from castiron._cli.inputs import INPUTS_HELP, are_images, read_call
from castiron._cli.options import add_program_arguments, check_output, open_program
from castiron._cli.summary import say_classes, say_outputs
from castiron._cli.terminal import say
from castiron._format.bundle import Port
from castiron._runtime.array_files import write_npy, write_npz
from castiron._runtime.program import Program, describe, run_ports
from castiron._runtime.tensors import from_pairs
from castiron._support.errors import InputError
from castiron.vision._labels import Labels

_TOP = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser, INPUTS_HELP)
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT.npz",
        help="gets the outputs by name; a .npy if there is only one (default: print a summary, or "
        "a classifier's top classes)",
    )
    parser.add_argument(
        "--written-inputs", metavar="AFTER.npz", help="gets the inputs that the model changes"
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="for the model's random draws (default: 0)"
    )


def execute(options: argparse.Namespace) -> None:
    files = [path for path in (options.output, options.written_inputs) if path is not None]
    for path in files:
        check_output(path, [options.file, *options.inputs])
    if len(set(map(os.path.realpath, files))) < len(files):
        raise InputError(f"{options.output}: -o and --written-inputs need a file each")
    program = open_program(options)
    program.seed(options.seed)
    if not files and are_images(options.inputs, program):
        _say_each(program, options.inputs)
        return
    method = describe(program).method
    if options.output:
        _check_room(options.output, method.outputs, f"{method.name} returns")
    written = {place: port for place, port in enumerate(method.inputs) if port.written}
    if options.written_inputs:
        _check_room(options.written_inputs, written.values(), f"{method.name} changes")

    inputs = read_call(options.inputs, program)
    outputs = run_ports(program, inputs)
    if options.output:
        _save(options.output, method.outputs, outputs)
    else:
        say_outputs(method.outputs, outputs)
        for row, classes in enumerate(_top_classes(program, outputs)):
            say(f"image {row}:")
            say_classes(classes, indent=2)
    if options.written_inputs:
        _save(options.written_inputs, written.values(), [inputs[place] for place in written])


def _say_each(program: Program, images: Sequence[str]) -> None:
    """Each image has a call of its own, so there may be any number, of any shapes."""
    indent = 2 if len(images) > 1 else 0
    for path in images:
        outputs = run_ports(program, read_call([path], program))
        if indent:
            say(f"{path}:")
        if classes := _top_classes(program, outputs):
            say_classes(classes[0], indent)
        else:
            say_outputs(describe(program).method.outputs, outputs, indent)


def _top_classes(program: Program, outputs: Sequence[np.ndarray]) -> list[list[tuple[str, float]]]:
    """For each row of the batch. There are none unless the model is a classifier."""
    description = describe(program)
    labels = Labels.read(description.bundle.attachments)
    return labels.top(description.method, outputs, _TOP) if labels and labels.output else []


def _check_room(path: str, ports: Collection[Port], method_does: str) -> None:
    if path.endswith(".npy") and len(ports) != 1:
        raise InputError(
            f"{path}: a .npy holds one array, and {method_does} {len(ports)}; name a .npz"
        )


def _save(path: str, ports: Collection[Port], arrays: Sequence[np.ndarray]) -> None:
    arrays = list(map(from_pairs, arrays, ports))
    if path.endswith(".npy"):
        write_npy(path, arrays[0])
    else:
        write_npz(path, {port.name: array for port, array in zip(ports, arrays, strict=True)})
