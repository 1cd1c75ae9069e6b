"""Makes PyTorch give another of the answers that it is free to give."""

from typing import Any

import torch
from torch import Tensor

from castiron._reference.modes import NestingMode
from castiron._reference.torch_private import TorchDispatchMode, schema_of

aten = torch.ops.aten

_ORDERINGS = (
    aten.topk.default,
    aten.kthvalue.default,
    aten.mode.default,
    aten.sort.default,
    aten.sort.stable,
)
# For each product, the places of one factor and of the term that it adds.
_PRODUCTS = {
    aten.convolution.default: (0, 2),
    aten.addmm.default: (0, 1),
    aten.baddbmm.default: (0, 1),
    aten.mm.default: (0,),
    aten.bmm.default: (0,),
    aten.mv.default: (0,),
}


class StableTies(NestingMode):
    """Puts equal values in the order of their indices, as castiron does."""

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func not in _ORDERINGS or not args[0].ndim:
            return result
        names = (argument.name for argument in schema_of(func).arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        x, dim, k = args[0], given.get("dim", -1), given.get("k", 0)
        is_descending = given.get("largest", func is aten.topk.default) or given.get("descending")
        values, places = x.sort(stable=True, dim=dim, descending=bool(is_descending))
        if func is aten.topk.default:
            places = places.narrow(dim, 0, k)
        elif func is aten.kthvalue.default:
            places = places.narrow(dim, k - 1, 1)
        elif func is aten.mode.default:  # the last of them
            commonest: Tensor = func(x, dim, True)[0]
            places = places.where(values == commonest, 0).amax(dim, keepdim=True)
        return x.gather(dim, places).reshape(result[0].shape), places.reshape(result[1].shape)


class Rescaled(TorchDispatchMode):
    """Scales each product's terms, and its result back. Only the rounding changes."""

    supports_higher_order_operators = True

    def __init__(self, factor: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._factor = factor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS or args[0].dtype != torch.float32:
            return func(*args, **(kwargs or {}))
        scaled = (
            x * self._factor if place in _PRODUCTS[func] and x is not None else x
            for place, x in enumerate(args)
        )
        return func(*scaled, **(kwargs or {})) / self._factor
