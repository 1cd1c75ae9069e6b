"""Traces a module that keeps a recurrent state as a loop over its code for one token.

Its code for many tokens cannot serve: it is a Python loop over their count, and in some models it
ignores the state that it is given. So the module gets one token, between marks that the pass
`form_loops` turns into loops.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from castiron._frontends.hub.cache_layout import Slot
from castiron._frontends.torch.converters.registry import moves
from castiron._ir import turns

_MARKS: Mapping[str, tuple[str, Callable[..., Tensor], Callable[..., Any]]] = {
    # The arguments, the result while tracing, and the converter
    "turn": ("Tensor x", lambda x: x.new_empty(x.shape[1:]), lambda c, x: c.add(turns.Turn(), x)),
    "carried": ("Tensor x", torch.empty_like, lambda c, x: c.add(turns.Carried(), x)),
    "stacked": (
        "Tensor x, SymInt count",
        lambda x, count: x.new_empty(count, *x.shape),
        lambda c, x, count: c.add(turns.Stacked(count), x),
    ),
    "final": (
        "Tensor x, Tensor carried",
        lambda x, _: torch.empty_like(x),
        lambda c, x, carried: c.add(turns.Final(), x, carried),
    ),
}
for _name, (_arguments, _fake, _convert) in _MARKS.items():
    torch.library.define(f"castiron::{_name}", f"({_arguments}) -> Tensor")
    torch.library.register_fake(f"castiron::{_name}", _fake)
    moves(f"castiron::{_name}")(_convert)


@contextlib.contextmanager
def finding_recurrences(model: nn.Module, cache: Any) -> Iterator[dict[str, int]]:
    """Gives each module that updates a recurrent state, by its path, and its layer of `cache`."""
    found, running, update = dict[str, int](), list[str](), cache.update_recurrent_state

    def noted(state: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        found[running[-1]] = layer_idx
        return update(state, layer_idx, *args, **kwargs)

    def enter(path: str, *_: Any) -> None:
        running.append(path)

    def leave(*_: Any) -> None:
        running.pop()

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(cache, "update_recurrent_state", noted))
        for path, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(functools.partial(enter, path)))
            stack.enter_context(module.register_forward_hook(leave))
        yield found


@contextlib.contextmanager
def by_turns(module: nn.Module, cache: Any, slots: Sequence[Slot], count: int) -> Iterator[None]:
    """`slots` are the module's state. Tokens lie along the second axis of its tensors."""
    marks, carried = torch.ops.castiron, dict[Slot, Tensor]()

    def one_token(x: Tensor) -> Tensor:
        has_tokens = x.ndim > 1 and statically_known_true(x.shape[1] == count)
        return marks.turn(x.transpose(0, 1)).unsqueeze(1) if has_tokens else x

    def all_tokens(x: Tensor) -> Tensor:
        stacked: Tensor = marks.stacked(x.squeeze(1), count)
        return stacked.transpose(0, 1)

    def enter(_: nn.Module, *arguments: Any) -> Any:
        for slot in slots:
            carried[slot] = marks.carried(slot.get(cache))
            slot.put(cache, carried[slot].clone())  # the module writes to it
        return _mapped(one_token, arguments)

    def leave(_: nn.Module, __: Any, result: Any) -> Any:
        for slot in slots:
            slot.put(cache, marks.final(slot.get(cache), carried[slot]))
        return _mapped(all_tokens, result)

    entering = module.register_forward_pre_hook(enter, with_kwargs=True)
    with entering, module.register_forward_hook(leave):
        yield


def _mapped(change: Callable[[Tensor], Tensor], nest: Any) -> Any:
    """Unlike a pytree's map, it never takes a cache apart."""
    if type(nest) in (tuple, list):
        return type(nest)(_mapped(change, x) for x in nest)
    if type(nest) is dict:
        return {name: _mapped(change, x) for name, x in nest.items()}
    return change(nest) if isinstance(nest, Tensor) else nest
