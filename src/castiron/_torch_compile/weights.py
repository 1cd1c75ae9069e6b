"""Decides which of a region's weights are constants, and keeps programs for their current values.

A change of weights costs a compile, and each must last longer than the one before. Weights that
change more often than that become inputs of the program.
"""

import functools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from castiron._reference.torch_private import plain_tensors
from castiron._torch_compile.programs import Programs
from castiron._torch_compile.snapshot import Snapshot

_PATIENCE = 4  # the n-th change in a row must be followed by this to the n-th calls
_MOST_PARTIAL_CHANGES = 4  # after so many, one that comes too soon makes inputs of all weights
_MOST_INSTANCES = 64

_Addresses = tuple[int, ...]


class _Version:
    """The weights of one instance of a module, while they stay as they are."""

    def __init__(self, places: Sequence[int], tensors: Sequence[Tensor], generation: int) -> None:
        self.snapshot = Snapshot(zip(places, tensors, strict=True))
        self.generation, self.calls = generation, 0
        self.programs, self.freed = programs, freed = Programs(), set[int]()

        def release(place: int, _: object) -> None:
            freed.add(place)
            programs.clear()

        self._references = [
            weakref.ref(x.untyped_storage(), functools.partial(release, place))
            for place, x in zip(places, tensors, strict=True)
        ]

    @property
    def has_paid(self) -> bool:
        return not self.generation or self.calls >= _PATIENCE**self.generation


class Weights:
    def __init__(self, places: Collection[int]) -> None:
        self.constants = sorted(places)  # their places among the region's inputs
        self._versions: dict[_Addresses, _Version] = {}

    def programs_for(self, inputs: Sequence[Any]) -> Programs:
        """Those whose constants are these inputs' own. It may take some out of `constants`."""
        places, tensors = self._tensors(inputs)
        addresses = tuple(map(Tensor.data_ptr, tensors))
        version = self._versions.get(addresses)
        if version is None or version.freed or version.snapshot.changed():
            generation = self._retire(addresses, places)
            places, tensors = self._tensors(inputs)
            version = _Version(places, tensors, generation)
            self._versions[tuple(map(Tensor.data_ptr, tensors))] = version
        version.calls += 1
        return version.programs

    def _tensors(self, inputs: Sequence[Any]) -> tuple[Sequence[int], Sequence[Tensor]]:
        tensors = [inputs[place] for place in self.constants]
        if set(map(type, tensors)) <= {Tensor, nn.Parameter}:
            return self.constants, tensors
        parts = [(place, x) for place in self.constants for x in plain_tensors(inputs[place])]
        return [place for place, _ in parts], [x for _, x in parts]

    def _retire(self, addresses: _Addresses, places: Sequence[int]) -> int:
        """Drops the versions that these weights replace, and returns their own generation."""
        generation, restless = 0, set[int]()
        for old_addresses, old in list(self._versions.items()):
            pairs = zip(places, addresses, old_addresses, strict=True)
            moved = [place for place, now, then in pairs if now != then]
            if old.freed or 2 * len(moved) <= len(places):  # or else it is another instance
                del self._versions[old_addresses]
                generation = max(generation, old.generation + 1)
                if not old.has_paid:
                    restless |= {*moved, *old.freed} or old.snapshot.changed()
        if (restless and generation > _MOST_PARTIAL_CHANGES) or len(
            self._versions
        ) >= _MOST_INSTANCES:
            restless = set(self.constants)
        if restless:
            self.constants = [place for place in self.constants if place not in restless]
            self._versions.clear()
        return generation
