"""Finds a model's inputs in a calibration sample, which may hold labels and more besides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from castiron._format.bundle import Port
from castiron._reference.torch_private import pytree
from castiron._support.dtypes import FLOATS
from castiron._support.errors import InputError

_LEAVE_OUT = "Give only the inputs, as in calibration=(x for x, _ in data)"


class _Leaf(NamedTuple):
    key: str  # its path from the outermost dict that holds it, or empty if none does
    value: Any

    @property
    def rank(self) -> int:
        return self.value.ndim if isinstance(self.value, Tensor | np.ndarray) else 0

    def is_named(self, port: Port) -> bool:
        return bool(self.key) and f".{port.name}".endswith(f".{self.key}")

    def fits(self, port: Port) -> bool:
        """Whatever its batch."""
        value = np.asarray(self.value) if isinstance(self.value, int | float) else self.value
        if isinstance(value, Tensor):
            is_float = value.is_floating_point()
        elif isinstance(value, np.ndarray | np.number):
            is_float = value.dtype.kind == "f"
        else:
            return False
        if is_float != (port.dtype in FLOATS) or abs(self.rank - len(port.shape)) > 1:
            return False
        dims = port.shape[1:] if self.rank <= len(port.shape) else port.shape
        sizes = zip(reversed(dims), reversed(value.shape), strict=False)
        return all(dim.lower <= size <= dim.upper for dim, size in sizes)


@dataclass(frozen=True)
class InputFinder:
    """Names decide first, then order, then shapes. A guess is refused, or else told in `notes`."""

    ports: Sequence[Port]
    taken: Sequence[int]  # each port's place among the model's flattened arguments
    argument_count: int  # fixed ones too
    is_dataset: bool
    convert: Callable[[Any], Any]  # of an image, into numbers
    notes: list[str]

    def __call__(self, sample: Any) -> list[Any]:
        if isinstance(sample, Mapping) and all(port.name in sample for port in self.ports):
            return [self.convert(sample[port.name]) for port in self.ports]
        leaves = [_Leaf(key, self.convert(value)) for key, value in _flattened(sample, "")]
        is_dict = bool(leaves and leaves[0].key)
        if len(leaves) == self.argument_count and not is_dict:
            leaves = [leaves[place] for place in self.taken]
        found = self._by_name(leaves) if is_dict or len(self.ports) > 1 else {}
        rest, loose = [x for x in self.ports if x not in found], [x for x in leaves if not x.key]
        if is_dict and len(self.ports) == len(rest) == 1:
            return [self._by_shape(leaves).value]
        if len(loose) < len(rest):
            raise self._mismatch(leaves)
        found |= zip(rest, self._by_order(sample, loose, rest), strict=True)
        return [found[port].value for port in self.ports]

    def _by_name(self, leaves: Sequence[_Leaf]) -> dict[Port, _Leaf]:
        """Where dicts have the same keys, the first dict is for the first argument."""
        found, unused = {}, dict(enumerate(leaves))
        for port in self.ports:
            for place in [place for place, leaf in unused.items() if leaf.is_named(port)][:1]:
                found[port] = unused.pop(place)
        return found

    def _by_shape(self, leaves: Sequence[_Leaf]) -> _Leaf:
        """A dataset does not know what the model calls its only input."""
        (port,) = self.ports
        rank = max((x.rank for x in leaves if x.fits(port)), default=0)
        fitting = [x for x in leaves if x.fits(port) and x.rank == rank]
        if len(fitting) != 1 or not (self.is_dataset or len(leaves) > 1):
            raise self._mismatch(leaves)
        if sum(x.rank >= rank for x in leaves) > 1:
            self._note(f"'{port.name}' from each sample's {fitting[0].key!r}, which alone fits it")
        return fitting[0]

    def _by_order(self, sample: Any, leaves: list[_Leaf], ports: Sequence[Port]) -> list[_Leaf]:
        """If none fit, the first are taken, so that the error says what is wrong with those."""
        count = len(ports)
        runs = [leaves[first : first + count] for first in range(len(leaves) - count + 1)]
        fitting = [at for at, run in enumerate(runs) if all(map(_Leaf.fits, run, ports))]
        if not count or not fitting:
            return runs[0]
        first, *others = fitting
        if any(x.rank >= leaves[first].rank for x in leaves[:first]):  # more than a name or label
            return runs[0]
        if any(leaves[other].rank >= leaves[first].rank for other in others):
            is_plain = isinstance(sample, tuple | list) and sample[0] is leaves[0].value
            if first or not (self.is_dataset and is_plain):
                raise InputError(
                    f"it has {len(leaves)} values, and more than one of them could be "
                    f"'{ports[0].name}'. {_LEAVE_OUT}"
                )
            names = [port.name for port in ports]
            self._note(f"{names} from the start of each sample, though later values fit too")
        return runs[first]

    def _note(self, what: str) -> None:
        if (note := f"Calibration took {what}.") not in self.notes:
            self.notes.append(note)

    def _mismatch(self, leaves: Sequence[_Leaf]) -> InputError:
        names = [port.name for port in self.ports]
        if not (keys := [x.key for x in leaves if x.key]):
            return InputError(f"it has {len(leaves)} values, and the model takes {names}")
        shapes = ", ".join(f"{port.dtype}{port.shape_text}" for port in self.ports)
        return InputError(
            f"it has {keys[:20]}, and the model takes {names}, as {shapes}. Use the model's "
            "names, or give tuples of its inputs"
        )


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """A tokenizer's result is a Mapping that torch does not look into."""
    if isinstance(value, Mapping):
        for name, child in value.items():
            yield from _flattened(child, f"{key}.{name}" if key else str(name))
    elif isinstance(value, tuple | list):
        for place, child in enumerate(value):
            yield from _flattened(child, key and f"{key}.{place}")
    else:
        yield from ((key, leaf) for leaf in pytree.tree_leaves(value))
