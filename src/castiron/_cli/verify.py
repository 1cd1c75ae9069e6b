"""Compare a .iron file's answers with PyTorch's, and name the first layer that differs."""

import argparse
from collections.abc import Sequence
from typing import Any

import castiron
from castiron._arguments import unflatten
from castiron._cli.arrays import INPUTS_HELP, read_inputs
from castiron._cli.options import add_program_arguments, open_program
from castiron._cli.terminal import say, say_table
from castiron._compile import require_compiler
from castiron._program import Program, describe, run_ports
from castiron._tensors import to_torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser, f"{INPUTS_HELP} (default: the model's examples)", model=True)


def execute(options: argparse.Namespace) -> None:
    program = open_program(options)
    with open(options.model, "rb"):  # a mistyped name should not wait for torch to be imported
        require_compiler("Verifying")
    arguments = _arguments(program, options.inputs) if options.inputs else ()
    errors = castiron.verify(program, options.model, *arguments)
    say("The answers are the same as PyTorch's.")
    say_table([(name, f"error {error:.1e}") for name, error in errors.items()], indent=2)


def _arguments(program: Program, paths: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Files hold the flat inputs, and the model takes them nested."""
    method = describe(program).method
    arrays = read_inputs(paths, method)
    run_ports(program, [array.copy() for array in arrays])  # refuses what does not fit
    tensors = [
        to_torch(array.astype(port.dtype.numpy, order="C"), port.dtype)
        for array, port in zip(arrays, method.inputs, strict=True)
    ]
    named = {each.name: unflatten(each.tree, tensors) for each in method.parameters}
    return [named.pop(each.name) for each in method.parameters if each.positional], named
