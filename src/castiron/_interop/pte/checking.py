"""Compares the answers of a `.pte`, in ExecuTorch's runtime, with PyTorch's."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from castiron._frontends.torch.model import TorchModel
from castiron._interop.pte import runtime
from castiron._interop.pte.child import Session
from castiron._interop.pte.contents import Method, Port, read_contents
from castiron._reference.answers import decibels
from castiron._reference.model import Answer, Inputs
from castiron._reference.tensors import comparable
from castiron._reference.torch_private import pytree
from castiron._support.errors import InputError, VerifyError
from castiron._verify.reference import Reference


def check(
    path: str | os.PathLike[str], references: Sequence[tuple[str, Reference]], advice: str
) -> list[dict[str, float]]:
    """Each output's error for each method's name and reference, or a VerifyError."""
    methods = {method.name: method for method in read_contents(os.fspath(path)).methods}
    sessions = [
        Session(name, [_inputs(methods[name], reference, x.inputs) for x in reference.calls])
        for name, reference in references
    ]
    results = runtime.run(path, list(methods.values()), sessions)
    return [
        _compare(reference, calls, advice)
        for (_, reference), calls in zip(references, results, strict=True)
    ]


def _inputs(method: Method, reference: Reference, inputs: Inputs) -> list[Any]:
    """A `.pte` takes and returns the leaves of a PyTorch model's own arguments and results."""
    model = reference.model
    leaves = pytree.tree_leaves(
        model.arguments(inputs) if isinstance(model, TorchModel) else inputs
    )
    return fitted(method, [leaf for leaf in leaves if isinstance(leaf, Tensor)])


def fitted(method: Method, tensors: Sequence[Tensor]) -> list[Any]:
    """Laid out as the method wants them, among the values that were fixed at its export."""
    ports = [port for port in method.inputs if port.kind == "tensor"]
    if len(ports) != len(tensors) or not all(map(_fits, ports, tensors)):
        got = (f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}" for x in tensors)
        wanted = ", ".join(map(str, ports))
        raise InputError(f"{method.name} takes the tensors ({wanted}); got ({', '.join(got)})")
    laid_out = (
        torch.empty_permuted(x.shape, port.dim_order, dtype=x.dtype).copy_(x.detach())
        for port, x in zip(ports, tensors, strict=True)
    )
    return [next(laid_out) if port.kind == "tensor" else port.value for port in method.inputs]


def _fits(port: Port, x: Tensor) -> bool:
    if str(x.dtype) != f"torch.{port.dtype}" or x.ndim != len(port.shape):
        return False
    sizes = zip(x.shape, port.shape, strict=True)
    return all(size <= most if port.dynamic else size == most for size, most in sizes)


def _compare(reference: Reference, calls: list[list[Any]], advice: str) -> dict[str, float]:
    errors: dict[str, float] = {}
    for call, results in enumerate(calls):
        got = _answer(reference, results)
        findings = reference.findings(got, call)
        errors |= {x.name: max(x.error, errors.get(x.name, 0.0)) for x in findings}
        if not any(x.complaint for x in findings):
            continue
        where, framework = reference.calls[call].where, reference.model.framework
        lines = [f"In ExecuTorch's runtime, the answers differ from {framework}'s {where}:"]
        for x, ours, theirs in zip(findings, got, reference.answers[call], strict=True):
            lines.append(f"  {x.name}: {x.complaint or f'error {x.error:.1e}, which passes'}")
            if x.complaint.startswith("error"):
                lines[-1] += f" ({decibels(ours, theirs):.0f} dB above the noise)"
        raise VerifyError("\n".join([*lines, advice]))
    return errors


def _answer(reference: Reference, results: list[Any]) -> Answer:
    """ExecuTorch returns the inputs that a method changes first, and its fixed results too."""
    model, signature = reference.model, reference.model.signature
    changed = len(reference.names) - len(signature.output_names)
    written, outputs = results[:changed], results[changed:]
    in_all = isinstance(model, TorchModel) and model.source.program.call_spec.out_spec.num_leaves
    if len(signature.kept) < len(outputs) == in_all:
        outputs = [outputs[place] for place in signature.kept]
    if len(outputs) != len(signature.kept):
        raise VerifyError(
            f"The program's results number {len(outputs)}, and the model's are "
            f"{', '.join(signature.output_names)}. If it keeps only some, say which with --outputs."
        )
    return [comparable(x) if torch.is_tensor(x) else np.array(x) for x in (*outputs, *written)]
