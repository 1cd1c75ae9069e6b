"""What the operators that read images at places from data compute."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from castiron._ir import sampling
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph
from castiron._reference.modes import NestingMode
from castiron._reference.operators import defines, torchvision_ops

_POOLERS = {f"torchvision.{a}roi_{b}.default" for a in ("", "ps_") for b in ("align", "pool")}


def _checked(x: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    if not ((rois[:, 0] > -1) & (rois[:, 0] < len(x))).all():
        raise IndexError("a box is for an image that the batch lacks")
    return x, rois


class CheckedBoxes(NestingMode):
    """Raises where a box names no image, as a made-up one may. torchvision would crash."""

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if str(func) in _POOLERS:
            _checked(*args[:2])
        return func(*args, **kwargs)


def checking_boxes(graph: Graph) -> contextlib.AbstractContextManager[Any]:
    """For running the model that `graph` was read from."""
    pools = any(isinstance(node.op, sampling.RoiOp) for node in all_nodes(graph))
    return CheckedBoxes() if pools else contextlib.nullcontext()


@defines(sampling.RoiAlign)
def _roi_align(op: sampling.RoiAlign, x: Tensor, rois: Tensor) -> Any:
    arguments = (*_checked(x, rois), op.scale, *op.space, op.ratio)
    if op.position_sensitive:
        return torchvision_ops().ps_roi_align(*arguments)[0]
    return torchvision_ops().roi_align(*arguments, op.aligned)


@defines(sampling.RoiPool)
def _roi_pool(op: sampling.RoiPool, x: Tensor, rois: Tensor) -> Any:
    pool = getattr(torchvision_ops(), "ps_roi_pool" if op.position_sensitive else "roi_pool")
    return pool(*_checked(x, rois), op.scale, *op.space)[0]


@defines(sampling.BilinearSample)
def _bilinear_sample(_: Any, x: Tensor, rows: Tensor, columns: Tensor, gains: Tensor) -> Tensor:
    """In float64, since scaling the places to `-1..1` rounds them."""
    places = torch.stack([columns, rows], -1).double().flatten(0, 2).flatten(1, -2)[:, None]
    grid = (2 * places + 1) / torch.tensor([x.shape[4], x.shape[3]]) - 1
    found = F.grid_sample(
        x.flatten(0, 1).double(), grid.nan_to_num(2).clamp(-4, 4), align_corners=False
    )
    return found.to(x.dtype).reshape(*x.shape[:3], *rows.shape[3:]) * gains


def resized_maps(maps: Tensor, sizes: Tensor) -> Iterator[Tensor]:
    """Each as [channels, places]."""
    for each, size in zip(maps, sizes.tolist(), strict=True):
        yield F.interpolate(each[:, None], size, mode="bicubic", align_corners=False).flatten(1)


def resized_peak(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    places, values = (
        maps.new_empty(maps.shape[:2], dtype=torch.int64),
        maps.new_empty(maps.shape[:2]),
    )
    for number, resized in enumerate(resized_maps(maps, sizes)):
        values[number], places[number] = resized.max(1)
    return places, values


defines(sampling.ResizedPeak)(lambda op, maps, sizes: resized_peak(maps, sizes))
