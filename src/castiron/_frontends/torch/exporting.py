"""Runs torch.export as castiron needs it, and explains its failures."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castiron._frontends.torch import (  # noqa: F401 - they register stand-ins
    detection,
    encoders,
    linalg,
    nms,
    plain_arguments,
    pooling,
    spectral,
)
from castiron._frontends.torch.advice import cannot_trace
from castiron._frontends.torch.assignments import assignments_as_writes, refuse_misfits
from castiron._frontends.torch.dimensions import Declared, declared_dims, traceable
from castiron._frontends.torch.fixed_sizes import FixedSizes
from castiron._frontends.torch.places import Place
from castiron._frontends.torch.sequences import Sequences
from castiron._frontends.torch.stand_ins import standing_in
from castiron._reference.torch_private import buffers_of, parameters_of
from castiron._support.errors import CompileError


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
    fixed = FixedSizes(module)
    declared: Declared = {}
    try:
        # On a failure, PyTorch prints the whole graph so far.
        with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
            declared = declared_dims(module, example, shapes)
            args, kwargs = traceable(example, declared)
            with tracing(module) as misfits, standing_in(), Sequences(), fixed.watching():
                program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    except own_errors:
        raise
    except Exception as error:
        if "meta" in str(error) and (name := next(_meta_tensors(module), None)):
            raise CompileError(
                f"The constant {name!r} has no data: it is a meta tensor. Load the weights first."
            ) from None
        fixed.refuse(declared)
        raise cannot_trace(error, Place.of_error(error, module)) from error
    fixed.refuse(declared)
    refuse_misfits(program, misfits)
    return program, declared


def _meta_tensors(module: nn.Module) -> Iterator[str]:
    for path, part in module.named_modules():
        for name, value in (vars(part) | parameters_of(part) | buffers_of(part)).items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                yield f"{path}.{name}" if path else name
