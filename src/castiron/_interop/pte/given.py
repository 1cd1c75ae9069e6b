"""Tries a `.pte` that the user already has, whoever made it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from castiron._frontends.kinds import Kind, kind_of
from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.signature import read_signature
from castiron._frontends.torch.sources import Source, open_source, quiet_torch
from castiron._interop.pte import runtime
from castiron._interop.pte.checking import check, fitted
from castiron._interop.pte.child import Session
from castiron._interop.pte.contents import Method, Port
from castiron._ir.graph import Graph, TensorType, Value
from castiron._reference.model import Model
from castiron._support.dtypes import DType
from castiron._support.errors import CompileError, InputError
from castiron._support.onnx_packages import require_onnx
from castiron._verify.reference import Reference

_ADVICE = (
    "If the file is quantised, that may be all. If not, and it is of this model, ExecuTorch has "
    "lowered it wrongly: try castiron export --to pte."
)


def compare(
    path: str,
    method: Method,
    model: str,
    arrays: Sequence[np.ndarray],
    outputs: Sequence[str] | None,
) -> dict[str, float]:
    with quiet_torch():
        captured: Model
        if kind_of(model) is Kind.ONNX:
            require_onnx("Reading an ONNX model")
            from castiron._frontends.onnx.capture import capture_onnx  # it imports onnx

            ports = (port for port in method.inputs if port.kind == "tensor")
            example = list(map(_tensor, arrays) if arrays else map(_made_up, ports))
            captured = capture_onnx(model, example, None, None, outputs)
        else:
            captured = _captured(open_source(model, tuple(arrays) or None, None), outputs)
        reference = Reference(captured, captured.example, repeats=True)
        if arrays:
            reference = replace(reference, where="on these inputs")
        return check(path, [(method.name, reference)], _ADVICE)[0]


def run_alone(path: str, methods: Sequence[Method], arrays: Sequence[np.ndarray]) -> None:
    """Runs each method once, on the arrays or else on made-up inputs."""

    def session(method: Method) -> Session:
        ports = (port for port in method.inputs if port.kind == "tensor")
        tensors = list(map(_tensor, arrays) if arrays else map(_made_up, ports))
        return Session(method.name, [fitted(method, tensors)])

    runtime.run(path, methods, list(map(session, methods)))


def _captured(source: Source, outputs: Sequence[str] | None) -> TorchModel:
    """Comparing needs only the signature, so castiron need not know the model's operators."""
    signature = read_signature(source.program, outputs)
    try:
        return capture([source], outputs)[0]
    except CompileError:
        unknown = Value(TensorType(DType.float32, ()))
        inputs, results = ((unknown,) * len(x) for x in (signature.taken, signature.kept))
        return TorchModel(Graph(inputs, (), results), signature, source)


def _tensor(array: np.ndarray) -> Tensor:
    if array.dtype.kind not in "biuf":
        raise InputError(f"an input is an array of {array.dtype}; give numbers or booleans")
    return torch.from_numpy(array.astype(array.dtype.name, order="C"))


def _made_up(port: Port) -> Tensor:
    """One is a safe index, divisor and mask, where a random integer may not be."""
    if (dtype := getattr(torch, port.dtype, None)) is None:
        raise InputError(f"castiron cannot make an input of {port}")
    if not dtype.is_floating_point:
        return torch.ones(port.shape, dtype=dtype)
    return torch.rand(port.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
