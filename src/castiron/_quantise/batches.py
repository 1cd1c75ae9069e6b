"""Regroups calibration samples of any batch size into calls that a model takes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from castiron._format.bundle import Port
from castiron._reference.tensors import tiled
from castiron._support.errors import InputError


class Batcher:
    """It drops no row, and holds less than a call. A short call is filled with its own rows."""

    def __init__(self, ports: Sequence[Port], has_batches: bool) -> None:
        self._ports, self._has_batches = ports, has_batches
        self._extra_axes: int | None = None  # as the first sample has them: -1, 0 or 1
        self._waiting: list[Tensor] = []
        self.has_regrouped = False

    def calls(self, sample: list[Tensor]) -> Iterator[list[Tensor]]:
        extra = self._extra_axes = self._axes_of(sample)
        if extra == 1:
            calls = [list(row) for row in zip(*sample, strict=True)]
        else:
            calls = [[x[None] for x in sample] if extra else sample]
        for call in calls:
            misfits = [pair for pair in zip(self._ports, call, strict=True) if not _fits(*pair)]
            if not misfits and not self._waiting:
                yield call
            elif extra < 1 and self._has_rows(call):
                self.has_regrouped = True
                yield from self._regrouped(call)
            elif misfits:
                port = misfits[0][0]
                raise wrong_shape(port, sample[self._ports.index(port)])
            else:
                yield call

    def rest(self) -> Iterator[list[Tensor]]:
        waiting, self._waiting = self._waiting, []
        if waiting:
            yield [tiled(x, [self._ports[0].shape[0].lower, *x.shape[1:]]) for x in waiting]

    def _axes_of(self, sample: Sequence[Tensor]) -> int:
        """A sample may lack the batch axis, or have one more, in all of its inputs alike."""
        found = {x.ndim - len(port.shape) for port, x in zip(self._ports, sample, strict=True)}
        allowed = {0, 1} if self._has_batches else {-1, 0, 1}
        if len({x.shape[:1] for x in sample}) > 1:
            allowed.remove(1)
        if self._extra_axes is not None:
            allowed &= {self._extra_axes}
        if len(found) <= 1 and found <= allowed:
            return min(found, default=0)
        pairs = list(zip(self._ports, sample, strict=True))
        expected = self._extra_axes or 0
        raise wrong_shape(*max(pairs, key=lambda x: x[1].ndim - len(x[0].shape) != expected))

    def _has_rows(self, call: Sequence[Tensor]) -> bool:
        """Whether all inputs share their first axis, and fit but for it."""
        batches = {tuple(dim[:2] for dim in port.shape[:1]) for port in self._ports}
        if len(batches) > 1 or len({x.shape[:1] for x in call}) > 1 or not call[0].ndim:
            return False
        fitting = (_fits(port, x, start=1) for port, x in zip(self._ports, call, strict=True))
        return all(fitting) and self._ports[0].shape[0].upper > 0

    def _regrouped(self, rows: list[Tensor]) -> Iterator[list[Tensor]]:
        if [x.shape[1:] for x in self._waiting] == [x.shape[1:] for x in rows]:
            rows, self._waiting = [torch.cat(x) for x in zip(self._waiting, rows, strict=True)], []
        yield from self.rest()
        batch = self._ports[0].shape[0]
        for first in range(0, len(rows[0]), batch.upper):
            call = [x[first : first + batch.upper] for x in rows]
            if len(call[0]) >= batch.lower:
                yield call
            else:
                self._waiting = [x.clone() for x in call]  # a loader may reuse its memory


def _fits(port: Port, tensor: Tensor, start: int = 0) -> bool:
    sizes = zip(port.shape[start:], tensor.shape[start:], strict=True)
    return all(dim.lower <= size <= dim.upper for dim, size in sizes)


def wrong_shape(port: Port, tensor: Tensor) -> InputError:
    return InputError(f"'{port.name}' needs shape {port.shape_text}, and got {list(tensor.shape)}")
