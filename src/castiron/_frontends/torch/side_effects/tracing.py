"""Stands between torch.export and the model, to see to what the tracer would miss."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from castiron._frontends.torch.side_effects.isolation import CALL, isolation_of
from castiron._frontends.torch.side_effects.known_values import KnownValues
from castiron._frontends.torch.side_effects.slots import Slot, slots_of
from castiron._reference.torch_private import pytree

aten = torch.ops.aten

_DATA: Any = Tensor.data


class Trace(TorchFunctionMode):
    """One call of the model under the tracer, which knows nothing of `.data`.

    It also leaves out a `contiguous()` that does nothing, though it may for another argument.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self._isolation = module, isolation_of(module)
        self._rebound: dict[int, tuple[Tensor, Tensor]] = {}
        self._inputs: list[Any] = []
        self.known: KnownValues | None = None

    def run(self, args: Any, kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        self._inputs = [x.untyped_storage() for x in leaves if _is_strided(x)]
        with self:
            result = self._isolation(*args, **kwargs)
        return pytree.tree_map(self.current, result) if self._rebound else result

    def slots(self) -> dict[str, Slot]:
        return slots_of(self.module, self._isolation)

    def see_values(self, stored: Mapping[str, Tensor]) -> None:
        """From here on, Python sees what these tensors of the model, by path, alone decide."""
        traced = self.slots()
        pairs = {path: (traced[path].value, x) for path, x in stored.items() if path in traced}
        self.known = KnownValues(pairs)

    def current(self, item: Any) -> Any:
        """What was last assigned to its `.data`, or else the item itself."""
        return self._rebound[id(item)][1] if id(item) in self._rebound else item

    @contextlib.contextmanager
    def calling(self, call: Callable[[Any, Any], Any]) -> Iterator[None]:
        """Has the export trace `call(args, kwargs)`, which calls `run`."""

        def entered(*args: Any, **kwargs: Any) -> Any:
            with self._isolation.entered():
                return call(args, kwargs)

        with mock.patch.dict(vars(self.module), {CALL: entered}):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func == _DATA.__set__:
            self._rebound[id(args[0])] = (args[0], self.current(args[1]).detach())
            return None
        if self._rebound:
            args, kwargs = pytree.tree_map(self.current, (args, kwargs))
        if func == _DATA.__get__:
            return args[0].detach()
        if func is Tensor.contiguous and self._is_of_input(args[0]):
            return aten.contiguous.default(aten.alias.default(args[0]), **kwargs)
        return self.known.call(func, args, kwargs) if self.known else func(*args, **kwargs)

    def _is_of_input(self, tensor: Tensor) -> bool:
        return _is_strided(tensor) and any(tensor.untyped_storage() is x for x in self._inputs)


def _is_strided(item: Any) -> bool:
    return isinstance(item, Tensor) and item.layout == torch.strided
