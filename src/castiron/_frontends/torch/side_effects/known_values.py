"""Lets Python see the values of tensors that no input decides, as in `if self.is_initialised:`.

The tracer hides all values. Here the calls that made such a tensor are run again on real tensors.
"""

import concurrent.futures
import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from castiron._reference.torch_private import assert_async, is_fake, pytree, version_of

_READS = {
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.item),
    *(Tensor.tolist, Tensor.equal, Tensor.allclose, Tensor.is_nonzero),
    *(torch.equal, torch.allclose, torch.is_nonzero),
}
_FIXED = (
    *(bool, int, float, complex, str, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_IN_PLACE = re.compile(r"[^_].*_|__(setitem|iand|ior|ixor|ilshift|irshift)__")


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    arguments: Any
    result: Any
    changes: set[Any]  # the storages that it makes, views or writes to


class KnownValues:
    def __init__(self, stored: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        """`stored` has the model's tensors by path: as the tracer has them, and the real ones."""
        self._stored = {id(fake): (path, fake, real) for path, (fake, real) in stored.items()}
        self._known = {id(fake) for fake, _ in stored.values()}
        self._overwritten: set[Any] = set()  # storages, with values that are not known
        self._calls: list[_Call] = []
        self.read: set[str] = set()  # the paths whose values Python has seen
        self.written: set[str] = set()

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A tensor may stand for a size, as in `x[:end]`. Then its value takes its place."""
        numbers = [x for x in _tensors((args[1:], kwargs)) if self._is_known_integer(x)]
        if not numbers:
            return self._call(function, args, kwargs)
        with contextlib.suppress(GuardOnDataDependentSymNode):
            result = self._call(function, args, kwargs)
            if _sizes_from_data(result) <= _sizes_from_data((args, kwargs)):
                return result

        def plain(leaf: Any) -> Any:
            if type(leaf) is slice:
                return slice(*map(plain, (leaf.start, leaf.stop, leaf.step)))
            is_number = any(leaf is x for x in numbers)
            return self._call(Tensor.item, (leaf,), {}) if is_number else leaf

        rest, kwargs = pytree.tree_map(plain, (args[1:], kwargs))
        return self._call(function, (*args[:1], *rest), kwargs)

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensors = _tensors((args, kwargs))
        is_known = all(map(self._is_known, _leaves((args, kwargs))))
        if is_known and function in _READS and (values := self._values(tensors)):
            for tensor in tensors:  # in case a call of another size changes them
                is_same = torch.isclose(tensor, values[id(tensor)], 1e-5, 0, equal_nan=True).all()
                assert_async(is_same, "the model decides by a tensor that has changed")
            return _untraced(lambda: _run(function, (args, kwargs), values))
        versions = list(map(version_of, tensors))
        result = function(*args, **kwargs)
        written = {
            _storage(x) for x, old in zip(tensors, versions, strict=True) if version_of(x) != old
        }
        written.update(map(_storage, _unversioned_writes(function, args, kwargs)))
        if written:
            self.written.update(p for p, x, _ in self._stored.values() if _storage(x) in written)
        if not is_known:
            self._overwritten |= written
        elif changes := written | set(map(_storage, _tensors(result))):
            self._calls.append(_Call(function, (args, kwargs), result, changes))
            self._known.update(map(id, _tensors(result)))
        return result

    def _is_known(self, leaf: Any) -> bool:
        if not isinstance(leaf, Tensor):
            return isinstance(leaf, _FIXED)
        if leaf.layout != torch.strided or not all(isinstance(n, int) for n in leaf.shape):
            return False
        was_known = id(leaf) in self._known or not is_fake(leaf)
        return was_known and _storage(leaf) not in self._overwritten

    def _is_known_integer(self, tensor: Tensor) -> bool:
        is_integer = tensor.dtype in (torch.int32, torch.int64) and not tensor.ndim
        return is_integer and self._is_known(tensor)

    def _values(self, tensors: list[Tensor]) -> dict[int, Tensor] | None:
        """By each traced tensor's id. None if random draws decide them."""
        calls, used = [], list(tensors)
        needed = set(map(_storage, used))
        for call in reversed(self._calls):
            if call.changes & needed:
                calls.append(call)
                used += _tensors(call.arguments)
                needed.update(map(_storage, _tensors(call.arguments)))
        stored = [self._stored[id(x)] for x in used if id(x) in self._stored]
        self.read.update(path for path, _, _ in stored)

        def replay() -> dict[int, Tensor] | None:
            values = {id(x): x.detach().clone() for x in used if not is_fake(x)}
            values |= {id(fake): real.detach().clone() for _, fake, real in stored}
            with torch.random.fork_rng(devices=[]):
                before = torch.get_rng_state()
                for call in reversed(calls):
                    result = _run(call.function, call.arguments, values)
                    values.update(
                        zip(map(id, _tensors(call.result)), _tensors(result), strict=True)
                    )
                return values if before.equal(torch.get_rng_state()) else None

        found: dict[int, Tensor] | None = _untraced(replay)
        return found


def _unversioned_writes(function: Callable[..., Any], args: Any, kwargs: Any) -> list[Tensor]:
    """A tensor that was made in inference mode has no version, so only the call can tell."""
    name = getattr(function, "__name__", "").partition(".")[0]
    in_place = args[:1] if _IN_PLACE.fullmatch(name) or kwargs.get("inplace") else ()
    return [x for x in _tensors((in_place, kwargs.get("out"))) if x.is_inference()]


def _run(function: Callable[..., Any], arguments: Any, values: Mapping[int, Tensor]) -> Any:
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: values[id(x)], arguments)
    return function(*args, **kwargs)


def _untraced(job: Callable[[], Any]) -> Any:
    """The tracer's modes belong to its own thread."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.no_grad()(job)).result()


def _leaves(tree: Any) -> list[Any]:
    """A slice's bounds too, since they may be dynamic."""
    leaves = pytree.tree_leaves(tree)
    return [y for x in leaves for y in ((x.start, x.stop, x.step) if type(x) is slice else (x,))]


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in _leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided]


def _sizes_from_data(tree: Any) -> set[Any]:
    return {symbol for x in _tensors(tree) for symbol in free_unbacked_symbols(x.shape)}


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage()
