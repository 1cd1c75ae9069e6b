"""Runs a model in float64, to learn how much of its answer is rounding."""

import itertools
from typing import Any

import torch

from castiron._frontends.torch.sources import Arguments
from castiron._reference.torch_private import TorchDispatchMode, pytree, schema_of

_MANY_WEIGHTS = 1 << 20


def run_in_float64(model: torch.nn.Module, arguments: Arguments) -> tuple[Any, Arguments]:
    """Return the result, and the arguments as the model left them. `model` must be a copy."""
    # Convolutions and recurrent layers compare their parameters' types before they dispatch.
    for module in itertools.filterfalse(_is_widened_at_each_use, model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.nn.Parameter(_widened(parameter), requires_grad=False))
    args, kwargs = arguments = pytree.tree_map(_widened, arguments)
    with torch.no_grad(), _Float64():  # type: ignore[no-untyped-call]
        return model(*args, **kwargs), arguments


def _is_widened_at_each_use(module: Any) -> bool:
    """So that a large model is never held whole in float64."""
    is_plain = type(module) in (torch.nn.Linear, torch.nn.Embedding)
    return is_plain and sum(x.numel() for x in module.parameters()) >= _MANY_WEIGHTS


class _Float64(TorchDispatchMode):
    """`model.double()` would miss plain attributes, and dtypes that the code spells out."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if schema_of(func).is_mutable or func.is_view:
            return func(*args, **(kwargs or {}))
        args, kwargs = pytree.tree_map(_widened, (args, kwargs or {}))
        return pytree.tree_map(_widened, func(*args, **kwargs))


def _widened(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return item.to(_widened(item.dtype))
    if isinstance(item, torch.dtype) and (item.is_floating_point or item.is_complex):
        return torch.complex128 if item.is_complex else torch.float64
    return item
