"""The sizes of the images that a network is compiled for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import Dim

from castiron._frontends.torch.dimensions import dynamic_axes, named_bounds
from castiron._reference.tensors import describe
from castiron._support.errors import CompileError

_AXES = {"batch": 0, "height": 2, "width": 3}
_LARGEST = 16384

Bounds = tuple[int, int]


@dataclass(frozen=True)
class Images:
    example: torch.Tensor
    dims: dict[int, Any]  # for torch.export, by axis
    size: tuple[int, int]  # the nearest to the model's usual height and width that is taken


def images_for(usual: Sequence[int], stride: int, example: Any, dynamic_shapes: Any) -> Images:
    """`usual` is the shape to take where neither an example nor a declared size gives one."""
    given = None if example is None else _checked(example, usual[1], stride)
    shape = list(usual if given is None else given.shape)
    dims = {}
    for name, (lowest, highest) in _declared(dynamic_shapes, shape).items():
        axis, step = _AXES[name], 1 if name == "batch" else stride
        first, last = max(-(-lowest // step), 1), highest // step
        declared = lowest if lowest == highest else f"{lowest}..{highest}"
        if first > last or highest > _LARGEST:
            raise CompileError(
                f"The {name} is to be {declared}, and this model needs a multiple of {step}, of "
                f"at least {step} and at most {_LARGEST}."
            )
        if given is not None and not first * step <= given.shape[axis] <= last * step:
            raise CompileError(
                f"The example's {name} is {given.shape[axis]}, and is to be {declared}."
            )
        shape[axis] = min(max(usual[axis], first * step), last * step)
        if first < last:
            dim = Dim(name if step == 1 else f"{name}_cells", min=first, max=last)
            dims[axis] = dim if step == 1 else step * dim
    if given is None:
        given = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return Images(given, dims, (shape[2], shape[3]))


def only_example(args: Any, kwargs: Mapping[str, Any] | None) -> Any:
    """None if there is none."""
    if kwargs or not (args is None or (isinstance(args, tuple | list) and len(args) <= 1)):
        raise CompileError(
            "An Ultralytics model takes no example, or one batch of images in a tuple, as "
            "castiron.compile(model, (torch.rand(1, 3, 384, 640),))."
        )
    return args[0] if args else None


def _checked(example: Any, channels: int, stride: int) -> torch.Tensor:
    if isinstance(example, np.ndarray) and example.dtype.kind == "f":
        example = torch.from_numpy(example.astype(np.float32))
    is_batch = torch.is_tensor(example) and example.is_floating_point() and example.ndim == 4
    if not (is_batch and example.shape[1] == channels and example.numel()):
        is_array = isinstance(example, np.ndarray)
        found = f"{example.dtype}{list(example.shape)}" if is_array else describe(example)
        raise CompileError(
            f"The example is {found}, and the model takes float32[batch, {channels}, height, "
            "width], with levels from 0 to 1."
        )
    if any(side % stride for side in example.shape[2:]):
        raise CompileError(
            "The example is {} by {} pixels, and this model needs multiples of {}.".format(
                *example.shape[2:], stride
            )
        )
    images: torch.Tensor = example.detach().to("cpu", torch.float32)
    return images


def _declared(dynamic_shapes: Any, shape: Sequence[int]) -> dict[str, Bounds]:
    """From sizes by name, or from what torch.export takes for the network's one argument."""
    if not dynamic_shapes:
        return {}
    is_mapping = isinstance(dynamic_shapes, Mapping)
    if is_mapping and dynamic_shapes.keys() <= _AXES.keys():
        return {name: named_bounds(name, size) for name, size in dynamic_shapes.items()}
    specs = list(dynamic_shapes.values()) if is_mapping else dynamic_shapes
    is_one = isinstance(specs, list | tuple) and len(specs) == 1
    if is_one and isinstance(specs[0], dict | list | tuple | None):
        dims = dict(dynamic_axes(torch.empty(shape, device="meta"), specs[0]))
        if dims.keys() <= set(_AXES.values()) and (dims or not is_mapping):
            return {
                name: named_bounds(name, dims[axis]) for name, axis in _AXES.items() if axis in dims
            }
    raise CompileError(
        "An Ultralytics model's dimensions are batch, height and width, as in "
        "dynamic_shapes={'batch': (1, 8), 'height': (64, 672), 'width': 640}."
    )
