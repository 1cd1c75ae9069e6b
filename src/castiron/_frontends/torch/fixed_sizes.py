"""Notes where a trace fixes a dynamic size, which PyTorch reports later and with no place."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from torch import nn

from castiron._frontends.torch.advice import FixedSize, not_dynamic
from castiron._frontends.torch.dimensions import Axis, Declared
from castiron._frontends.torch.places import Place
from castiron._reference.torch_private import pytree, watching_specialisations


class FixedSizes:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._fixed: dict[Axis, FixedSize] = {}
        self._shapes: dict[int, tuple[Any, ...]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def entered(_: nn.Module, args: Any, kwargs: Any) -> None:
            leaves = enumerate(pytree.tree_leaves((args, kwargs)))
            self._shapes = {place: tuple(getattr(x, "shape", ())) for place, x in leaves}

        hook = self._module.register_forward_pre_hook(entered, prepend=True, with_kwargs=True)
        with hook, watching_specialisations(self._note):
            yield

    def refuse(self, declared: Declared) -> None:
        """Only a Dim with a range was asked for. The tracer may fix a bare `Dim.AUTO`."""
        for (place, axis), fixed in self._fixed.items():
            if (dim := declared.get((place, axis))) and (dim.min or 0) < dim.max:
                name = getattr(dim, "__name__", None)
                what = f"The size {name!r}" if name else f"Dimension {axis} of input {place}"
                raise not_dynamic(what, fixed)

    def _note(self) -> None:
        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
        is_converted = not callers.isdisjoint(("__int__", "__index__"))
        for place, shape in self._shapes.items():
            for axis, size in enumerate(shape):
                is_fixed = not isinstance(size, int) and size.node.expr.is_number
                if is_fixed and (place, axis) not in self._fixed:
                    here = Place.here(self._module)
                    self._fixed[place, axis] = FixedSize(int(size.node.expr), here, is_converted)
