"""Moves data between torch and NumPy, without copying it."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from castiron._ir.graph import Value, constant
from castiron._reference.torch_private import pytree, suggest_memory_format
from castiron._support.dtypes import DType


class Unsupported(Exception):
    """An operator, or this use of it, cannot be compiled. The message may say why."""


def dtype_of(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in DType.__members__:
        raise Unsupported(f"{name} tensors are not supported")
    return DType[name]


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def part_dtype(dtype: torch.dtype) -> DType:
    """Its own or, for a complex one, that of its parts."""
    return dtype_of(dtype.to_real() if dtype in (torch.complex64, torch.complex128) else dtype)


def as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    """As a Graph holds it: if it is complex, with a last axis for its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def from_pairs(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return torch.complex(*tensor.unbind(-1)) if like.is_complex() else tensor


def to_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.layout != torch.strided:
        raise Unsupported("sparse tensors are not supported")
    tensor = as_pairs(tensor)
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.detach().view(torch.uint16)
    return tensor.numpy(force=True)


def to_tensor(array: np.ndarray, dtype: DType) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array).view(torch_dtype(dtype))


def to_constant(tensor: torch.Tensor) -> Value:
    dtype = part_dtype(tensor.dtype)
    return constant(to_array(tensor), dtype)


def comparable(tensor: torch.Tensor) -> np.ndarray:
    """An array whose error can be taken."""
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else as_pairs(tensor)
    return tensor.numpy(force=True)


def tiled(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Repeated or cut to `shape`, so that indices and masks stay plausible."""
    if not tensor.numel():
        return tensor.new_zeros(shape)
    layout = suggest_memory_format(tensor)  # PyTorch's resizing depends on it
    for axis, size in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor.contiguous(memory_format=layout)


def fits(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether `new` can take the place of `old`, at every size."""
    return old.dtype == new.dtype and statically_known_true(sym_eq(old.shape, new.shape))


def apart_from(tensors: Sequence[torch.Tensor], tree: Any) -> Any:
    """`tree`, with a clone of each tensor that a write to one of `tensors` would change."""
    memories = [tensor.untyped_storage() for tensor in tensors]

    def apart(x: torch.Tensor) -> torch.Tensor:
        return x.clone() if any(x.untyped_storage() is memory for memory in memories) else x

    return pytree.tree_map_only(torch.Tensor, apart, tree) if memories else tree


def describe(leaf: object) -> str:
    if not isinstance(leaf, torch.Tensor):
        return "None" if leaf is None else f"a {type(leaf).__name__}"
    return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
