"""Compare a .iron or .pte file's answers with PyTorch's, and say where they differ."""

import argparse
from collections.abc import Sequence
from typing import Any

import castiron
from castiron._cli import pte
from castiron._cli.inputs import INPUTS_HELP, read_call
from castiron._cli.options import add_program_arguments, open_program
from castiron._cli.terminal import say, say_table
from castiron._frontends.kinds import Kind, kind_of
from castiron._interop.pte.contents import is_pte
from castiron._runtime.arguments import unflatten
from castiron._runtime.program import Program, describe, run_ports
from castiron._runtime.tensors import from_pairs, to_torch
from castiron._support.distribution import require_compiler
from castiron._support.errors import InputError
from castiron._support.hub import is_hub_source
from castiron.vision._images import has_image_suffix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(
        parser,
        f"the model's ONNX or .pt2 file (loading a .pt2 can run its pickles), hf:OWNER/NAME or "
        f"folder, and then {INPUTS_HELP} (default: the model's examples). With no model, a "
        ".pte is only loaded and run",
        file="FILE",
    )
    parser.add_argument(
        "--outputs", action="append", metavar="NAME", help="the results that a .pte has kept"
    )
    parser.usage = "%(prog)s [options] FILE [MODEL] [INPUT ...]"


def execute(options: argparse.Namespace) -> None:
    first = options.inputs[0].lower() if options.inputs else ""
    has_model = first and not first.endswith((".npy", ".npz")) and not has_image_suffix(first)
    options.model = options.inputs.pop(0) if has_model else None
    errors = pte.verify(options) if is_pte(options.file) else _verify_program(options)
    if errors is not None:
        framework = "ONNX Runtime" if kind_of(options.model) is Kind.ONNX else "PyTorch"
        say(f"The answers are the same as {framework}'s.")
        say_table([(name, f"error {error:.1e}") for name, error in errors.items()], indent=2)


def _verify_program(options: argparse.Namespace) -> dict[str, float]:
    program = open_program(options)
    if options.model is None:
        raise InputError("give the model too, as in: castiron verify model.iron model.pt2")
    if options.outputs:
        raise InputError("--outputs is for a .pte: a .iron file knows which results it has kept")
    if not is_hub_source(options.model):
        open(options.model, "rb").close()  # a mistyped name should not wait for torch's import
    require_compiler("Verifying")
    arguments = _arguments(program, options.inputs) if options.inputs else ()
    return castiron.verify(program, options.model, *arguments)


def _arguments(program: Program, paths: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Files hold the flat inputs, and the model takes them nested."""
    method = describe(program).method
    arrays = read_call(paths, program)
    run_ports(program, [array.copy() for array in arrays])  # refuses what does not fit
    tensors = [
        from_pairs(to_torch(array.astype(port.dtype.numpy, order="C"), port.dtype), port)
        for array, port in zip(arrays, method.inputs, strict=True)
    ]
    named = {each.name: unflatten(each.tree, tensors) for each in method.parameters}
    return [named.pop(each.name) for each in method.parameters if each.positional], named
