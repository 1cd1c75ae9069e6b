"""Runs torch.export, and turns its failures into the user's line and the usual fix."""

import contextlib
import io
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castiron._frontends.torch.assignments import assignments_as_writes, refuse_misfits
from castiron._frontends.torch.dimensions import Declared, declared_dims, traceable
from castiron._frontends.torch.encoders import encoders_as_in_eager
from castiron._frontends.torch.nms import exportable_nms
from castiron._frontends.torch.origins import is_torch_file
from castiron._reference.torch_private import asserting_distributions, buffers_of, parameters_of
from castiron._support.errors import CompileError

_PACKAGE = Path(__file__).parents[2]

# What PyTorch's message or the error's type says, and what to do about it.
_FIXES = {
    r"Could not extract specialized integer": (
        "Python needs a number there, but a tensor's values decide it. Keep it as a tensor, or use "
        "torch.while_loop for a loop whose length depends on data."
    ),
    r"GuardOnDataDependent|[Dd]ata.dependent": (
        "The tracer cannot see a tensor's values. Choose with torch.where or torch.cond, loop with "
        "torch.while_loop, or state what always holds with torch._check(...)."
    ),
    r"\d+ not in range \[": "Give an example whose sizes are within the bounds in dynamic_shapes.",
    r"Constraints violated|conflicts between user-specified ranges": (
        "The model does not work alike at every size in dynamic_shapes. Narrow the range, or "
        "derive the size as in 32 * Dim(...). If the model keeps tensors from an earlier call, "
        "build it afresh and compile it before it is run."
    ),
    r"numpy|data pointer|data_ptr": (
        "The tracer follows only torch operators. Use them in place of NumPy or other libraries, "
        "or move that part out of the model."
    ),
    r"in output, which is not a known type": (
        "Return tensors, in tuples, lists or dicts. For a transformers model, pass use_cache=False."
    ),
    r"Unsupported input type": (
        "Give tensors and numbers, in tuples, lists or dicts. A dataclass must first be given to "
        "torch.export.register_dataclass."
    ),
    r"dynamic_shapes": (
        "dynamic_shapes needs one entry for each argument, nested as they are, as in "
        "({0: Dim('batch', max=8)}, None)."
    ),
    r"required (positional |keyword-only )?argument|positional arguments?|unexpected keyword": (
        "The example inputs must be the arguments of the model's forward()."
    ),
}
_OTHERWISE = "Check that the model runs on the example inputs, and uses only torch operators."


def export(
    module: nn.Module,
    example: Any,
    shapes: Any,
    tracing: Callable[[nn.Module], contextlib.AbstractContextManager[Any]] = assignments_as_writes,
    own_errors: tuple[type[Exception], ...] = (),
) -> tuple[ExportedProgram, Declared]:
    """Both `module` and `example` must be copies, since exporting can change them.

    `tracing` takes the place of `assignments_as_writes`, and may raise `own_errors`.
    """
    try:
        # On a failure, PyTorch prints the whole graph so far.
        with torch.no_grad(), exportable_nms(), contextlib.redirect_stderr(io.StringIO()):
            declared = declared_dims(module, example, shapes)
            args, kwargs = traceable(example, declared)
            with tracing(module) as misfits, encoders_as_in_eager(), asserting_distributions():
                program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    except own_errors:
        raise
    except Exception as error:
        if "meta" in str(error) and (name := next(_meta_tensors(module), None)):
            raise CompileError(
                f"The constant {name!r} has no data: it is a meta tensor. Load the weights first."
            ) from error
        said = f"{type(error).__name__}: {error}"
        fix = next((fix for sign, fix in _FIXES.items() if re.search(sign, said)), _OTHERWISE)
        raise CompileError(
            f"torch.export cannot trace the model{_place(error)}{summary(error)}"
            f"{_findings(error)}\n{fix}"
        ) from error
    refuse_misfits(program, misfits)
    return program, declared


def summary(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {_without_debugging_tips(line)}"


def _meta_tensors(module: nn.Module) -> Iterator[str]:
    for path, part in module.named_modules():
        for name, value in (vars(part) | parameters_of(part) | buffers_of(part)).items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                yield f"{path}.{name}" if path else name


def _place(error: BaseException) -> str:
    """The innermost line of the user's. Inside torch.cond, it is on a stack that Dynamo keeps."""
    causes = [error, error.__cause__ or error.__context__]
    traced = (frame for cause in causes for frame in getattr(cause, "real_stack", None) or ())
    frames = [
        frame
        for frame in (*traceback.extract_tb(error.__traceback__), *traced)
        if frame.line and frame.name != "__torch_function__"
        if not (is_torch_file(file := PurePath(frame.filename)) or file.is_relative_to(_PACKAGE))
    ]
    return "".join(f" at {f.filename}:{f.lineno}\n    {f.line}\n" for f in frames[-1:]) or ": "


def _findings(error: BaseException) -> str:
    """Which constraints on sizes failed, and the ones that PyTorch suggests in their place."""
    lines = str(error).partition("\nThe error above")[0].splitlines()[1:]
    if not any(line.startswith(("Suggested fixes", "  - ", "- ")) for line in lines):
        return ""
    return "".join(f"\n{_without_debugging_tips(line)[:200]}" for line in lines[:12] if line)


def _without_debugging_tips(line: str) -> str:
    return re.split(r" For more information| If you're using|  \(Size-like", line)[0]
