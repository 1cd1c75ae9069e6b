"""Checks a program that the user already has against a model, on the user's own inputs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from castiron._backends.cpu.targets import Options
from castiron._driver.backends import resolve_targets
from castiron._driver.hub_images import for_verifying
from castiron._driver.pipeline import rebuilt
from castiron._format.bundle import Method
from castiron._frontends.kinds import Kind, kind_of
from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.records import dataclasses_as_trees
from castiron._frontends.torch.sources import copy_arguments, open_source, quiet_torch
from castiron._reference.model import Model
from castiron._reference.torch_private import pytree
from castiron._runtime.opened import open_method
from castiron._runtime.program import Program, describe
from castiron._support.errors import InputError, VerifyError
from castiron._support.onnx_packages import require_onnx
from castiron._verify.noise import WithinNoise, noise_limits
from castiron._verify.reference import Reference
from castiron.delegates import PyTorch
from castiron.ultralytics._metadata import require_ultralytics

_ADVICE = (
    "If the file was compiled from other weights or other code, compile it again. If not, try "
    "strict_math, and report this as a fault in castiron."
)
_FROM_THE_START = "The program starts from its initial state, so the model must be in that too."


def check(
    program: Program, model: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> dict[str, float]:
    program = program.clone()
    method = describe(program).method
    if isinstance(model, Mapping):
        if method.name not in model:
            raise InputError(f"the models have no method {method.name!r}; got {list(model)}")
        model = model[method.name]
    is_given = args is not None or kwargs is not None
    with quiet_torch(), dataclasses_as_trees((args, kwargs)):
        if isinstance(args, tuple | list) or kwargs:
            _try_call(program, args or (), kwargs or {})
        captured = _read_model(program, model, args, kwargs)
        ours, theirs = map(_types, (method, captured.method(method.name)))
        if ours != theirs:
            raise VerifyError(f"The program is {ours}, but the model is {theirs}.")
        limits = noise_limits(program)
        kind = Reference if limits is None else functools.partial(WithinNoise, limits=limits)
        reference = kind(
            captured,
            captured.example,
            where="on these inputs" if is_given else "on the example inputs",
            advice=f"{_FROM_THE_START} {_ADVICE}" if captured.graph.state else _ADVICE,
            varies=not is_given and limits is None,
            repeats=True,
        )
        return reference.check(program, functools.partial(_rebuilt_like, program))


def _read_model(program: Program, model: Any, args: Any, kwargs: Any) -> Model:
    match kind_of(model):
        case Kind.HUB:
            model, args = for_verifying(model, describe(program).method, args, kwargs)
        case Kind.ONNX:
            return _onnx_model(program, model, args, kwargs)
        case Kind.ULTRALYTICS:
            model, args = _ultralytics_network(program, model, args, kwargs)
    return _torch_model(program, model, args, kwargs)


def _torch_model(program: Program, model: Any, args: Any, kwargs: Any) -> Model:
    method = describe(program).method
    outputs = [port.name for port in method.outputs] or None
    calls_torch = any(name == PyTorch.name for name, _ in describe(program).bundle.regions)
    [captured] = capture([open_source(model, args, kwargs)], outputs, calls_torch=calls_torch)
    return _with_ports_of(method, captured)


def _onnx_model(program: Program, model: Any, args: Any, kwargs: Any) -> Model:
    require_onnx("Reading an ONNX model")
    from castiron._frontends.onnx.capture import attached_bounds, capture_onnx  # it imports onnx

    method, bounds = describe(program).method, attached_bounds(describe(program).bundle.attachments)
    if bounds is not None:
        return capture_onnx(model, args, kwargs, bounds, [port.name for port in method.outputs])
    if args is None and kwargs is None:
        raise InputError("this file was not compiled from ONNX, so give inputs to compare them on")
    return capture_onnx(model, pytree.tree_leaves((args or (), kwargs or {})), None, None, None)


def _ultralytics_network(program: Program, model: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    require_ultralytics("Reading this checkpoint", InputError)
    from castiron._frontends.ultralytics.model import as_compiled  # it imports Ultralytics

    return as_compiled(describe(program).bundle, model, args, kwargs)


def _try_call(program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Wrong arguments get the program's own message, before any time goes into the model."""
    copies = copy_arguments((tuple(args), dict(kwargs)))
    args, kwargs = pytree.tree_map_only(np.ndarray, np.copy, copies)
    program(*args, **kwargs)
    program.reset()


def _with_ports_of(method: Method, captured: TorchModel) -> TorchModel:
    """Keywords and dict keys may come in another order than at compile time."""
    graph, signature = captured.graph, captured.signature
    names = [port.name for port in method.inputs]
    if sorted(names) == sorted(signature.input_names):
        order = [signature.input_names.index(name) for name in names]
        taken = tuple(signature.taken[i] for i in order)
        captured = replace(
            captured,
            graph=replace(graph, inputs=tuple(graph.inputs[i] for i in order)),
            signature=replace(signature, input_names=tuple(names), taken=taken),
        )
    return captured


def _types(method: Method) -> str:
    inputs, outputs = (
        ", ".join(str(x.dtype) for x in ports) for ports in (method.inputs, method.outputs)
    )
    return f"({inputs}) -> ({outputs})"


def _rebuilt_like(program: Program, captured: Model) -> Program:
    build = open_method(program).build
    return rebuilt(Options(resolve_targets(build.target)[0], build.strict_math), captured)
