"""Stands in for PyTorch's recurrent layers and packed sequences while a module is exported.

A packed sequence keeps its real form, whose sizes come from data. A layer pads it again, and runs
each row for its own length.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from castiron._frontends.torch.converters.registry import moves
from castiron._frontends.torch.frame import Frame
from castiron._frontends.torch.recurrent import KINDS, stacked_layers
from castiron._frontends.torch.stand_ins import stands_in_for
from castiron._ir.dynamic import Check
from castiron._ir.graph import Value
from castiron._ir.recurrent import Kind


@stands_in_for("torch.nn.modules.rnn:RNNBase.check_forward_args")
@stands_in_for("torch.nn.modules.rnn:LSTM.check_forward_args")
def _check_forward_args(layer: Any, input: Tensor, hidden: Any, batch_sizes: Tensor | None) -> Any:
    """PyTorch's reads the batch size from data. Our operator checks the state instead."""
    return NotImplemented if batch_sizes is None else layer.check_input(input, batch_sizes)


@stands_in_for("torch.nn.utils.rnn:pad_packed_sequence")
def _pad_packed_sequence(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> tuple[Tensor, Tensor]:
    """PyTorch's branches on the longest length."""
    length = sequence.batch_sizes.size(0) if total_length is None else total_length
    padded, lengths = torch.ops.aten._pad_packed_sequence.default(
        sequence.data, sequence.batch_sizes, batch_first, padding_value, length
    )
    if (order := sequence.unsorted_indices) is None:
        return padded, lengths
    return padded.index_select(int(not batch_first), order), lengths[order]


class Sequences(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # How many sequences there are: for each `batch_sizes`, and for each `batch_sizes[0]`.
        self._batches, self._firsts = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name: Any = None if kwargs else _NAMES.get(func)
        if name in KINDS:
            is_packed = isinstance(args[1], Tensor) and args[1].dtype == torch.int64
            return (self._packed_layers if is_packed else stacked_layers)(name, *args)
        if name:
            return (self._pack if name == "_pack_padded_sequence" else self._pad)(*args)
        if func is torch.as_tensor and args and _are_sizes(args[0]):
            return torch.stack([torch.full((), size, **kwargs) for size in args[0]])
        if func is torch.zeros:  # a layer's first state
            args = [self._firsts.get(x, x) if isinstance(x, Tensor) else x for x in args]
        result = func(*args, **kwargs)
        if func is Tensor.__getitem__ and args[0] in self._batches and _is_zero(args[1]):
            self._firsts[result] = self._batches[args[0]]
        return result

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        time, batch = x.shape[:2]
        torch._check(lengths.shape[0] == batch, lambda: "there must be one length for each row")
        before = lengths[(torch.arange(batch) - 1).clamp_min(0)]
        for holds, need in (
            (lengths > 0, "be greater than 0"),
            (lengths <= time, "not exceed the length of the padded input"),
            (lengths <= before, "be in decreasing order, or else pass enforce_sorted=False"),
        ):
            lengths = _checked(lengths, holds.all(), f"the lengths of packed sequences must {need}")
        is_active = torch.arange(time)[:, None] < lengths
        counts = is_active.sum(1)
        data, batch_sizes = x[is_active], counts[counts > 0]
        for each in (data, batch_sizes):
            torch._check(each.shape[0] >= 1)
        self._batches[batch_sizes] = batch
        return data, batch_sizes

    def _places(self, data: Tensor, batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
        """For each time and row: whether it has an element, and the place of that in `data`."""
        if batch_sizes not in self._batches:  # as when the caller has packed it
            batch: Any = batch_sizes[0].item()
            torch._check(batch >= 1)
            torch._check(batch <= data.shape[0])
            self._batches[batch_sizes] = batch
        rows, starts = torch.arange(self._batches[batch_sizes]), batch_sizes.cumsum(0) - batch_sizes
        return rows < batch_sizes[:, None], starts[:, None] + rows

    def _pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, length: Any
    ) -> tuple[Tensor, Tensor]:
        is_active, places = self._places(data, batch_sizes)
        lengths, times = is_active.sum(0), torch.arange(length)
        message = "total_length must be at least the length of each packed sequence"
        lengths = _checked(lengths, (lengths <= length).all(), message)
        is_active = times[:, None] < lengths
        places = places[times.clamp_max(batch_sizes.shape[0] - 1)] * is_active
        padded = data[places].masked_fill(~is_active[(..., *[None] * (data.ndim - 1))], fill)
        return padded.transpose(0, 1) if batch_first else padded, lengths

    def _packed_layers(
        self, kind: Kind, data: Tensor, batch_sizes: Tensor, hx: Any, *options: Any
    ) -> tuple[Tensor, ...]:
        is_active, places = self._places(data, batch_sizes)
        x, (count, _) = data[places * is_active], data.shape
        arguments: Any = (x, hx, *options, False, is_active.sum(0))
        y, *state = stacked_layers(kind, *arguments)
        # All padding goes to one spare place.
        targets = torch.where(is_active, places, count).flatten()
        sources = places.new_zeros(count + 1).scatter(0, targets, torch.arange(targets.shape[0]))
        return y.flatten(0, 1)[sources.narrow(0, 0, count)], *state


def _is_zero(index: Any) -> bool:
    return type(index) is int and index == 0


def _are_sizes(items: Any) -> bool:
    """Whether it is a list of lengths that `as_tensor` would fix at their traced values."""
    kinds = set(map(type, items)) if isinstance(items, list | tuple) else set()
    return kinds - {int} == {torch.SymInt}


@torch.library.custom_op("castiron::checked", mutates_args=())
def _checked(x: Tensor, holds: Tensor, message: str) -> Tensor:
    if not holds:
        raise RuntimeError(message)
    return x.clone()


_checked.register_fake(lambda x, holds, message: torch.empty_like(x))


@moves("castiron::checked")
def _check(c: Frame, x: Value, holds: Value, message: str) -> Value:
    c.add(Check(c.bind(holds, 0, 1), message, blames_inputs=False))
    return x


def _spellings(name: str) -> list[Any]:
    """A module calls torch's function, and TorchScript one of ATen's overloads."""
    packet = getattr(torch.ops.aten, name)
    return [getattr(torch, name), *(getattr(packet, overload) for overload in packet.overloads())]


_NAMES = {
    function: name
    for name in (*KINDS, "_pack_padded_sequence", "_pad_packed_sequence")
    for function in _spellings(name)
}
