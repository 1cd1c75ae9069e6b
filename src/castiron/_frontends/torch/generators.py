"""What a trace cannot see of a model's random generators, and eager calls of a copy show.

A trace freezes a number from Python's or NumPy's process-wide generator, and forgets a
`manual_seed`, after which PyTorch draws the same numbers in every call.
"""

import contextlib
import copy
import itertools
import pickle
import random
import traceback
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils.weak import WeakIdKeyDictionary

from castiron._frontends.torch.aliases import writes
from castiron._frontends.torch.draws import used_draws
from castiron._frontends.torch.origins import is_torch_file, origin_of
from castiron._reference.distributions import arguments, is_draw
from castiron._reference.torch_private import TorchDispatchMode, name_of, pytree, with_graph
from castiron._support.errors import CompileError

aten = torch.ops.aten

_PACKAGE = PurePath(__file__).parents[2]
_SAMPLES = 1024
_WORDS = 624  # in the state of a Mersenne Twister, which both generators are


@dataclass(frozen=True)
class Trial:
    """Makes a copy of the model, and one of its example."""

    model: Callable[[], nn.Module]
    example: Callable[[], Any]

    def call(self, model: nn.Module, mode: Any) -> Any:
        args, kwargs = self.example()
        with torch.no_grad(), mode:
            return model(*args, **kwargs)


@contextlib.contextmanager
def refusing_python_draws(trial: Trial) -> Iterator[None]:
    """Around a trace. A model may draw and ignore the number, as LayerDrop does in eval mode."""
    with _keeping_python_generators():
        before = _python_states()
        yield
        if _python_states() == before:
            return
        usual, *others = (_operations(trial, order) for order in (0, 1, -1))
    for ours, theirs in (pair for other in others for pair in itertools.zip_longest(usual, other)):
        if ours != theirs:
            raise CompileError(
                f"{(ours or theirs).place}the model uses a number from Python's `random` or from "
                "`np.random`, which would become a constant. Draw it with torch, as by "
                "torch.rand(()), and choose by it with torch.where or torch.cond; or pass it in."
            )


def with_seeded_draws_fixed(program: ExportedProgram, trial: Trial) -> ExportedProgram:
    """Draws that the model seeds alike in each call become constants, with PyTorch's numbers."""
    if not (used := [node.name for node in used_draws(program)]):
        return program
    model, calls = trial.model(), (_Draws(), _Draws())
    with torch.random.fork_rng([]), contextlib.suppress(Exception):  # the check reports a failure
        for seed, draws in enumerate(calls):
            torch.default_generator.manual_seed(seed)
            trial.call(model, draws)
    is_fixed = list(map(torch.equal, *(draws.states for draws in calls)))
    if not any(is_fixed):
        return program

    fixed_program = with_graph(program, copy.deepcopy(program.graph))
    graph, module = fixed_program.graph, fixed_program.graph_module
    nodes = [x for x in graph.nodes if x.name in used or is_draw(x.target, x.args, x.kwargs)]
    for place, node in enumerate(nodes):
        if node.name not in used:
            continue
        if len(nodes) != len(is_fixed) or not is_fixed[place] or not _needs_no_data(node):
            raise CompileError(
                f"{origin_of(node)}: the model sets a seed in each call. castiron can repeat "
                "PyTorch's numbers for a seed only if it covers all draws, and they have fixed "
                "sizes and parameters. Take the seeding out of the model, and call program.seed()."
            )
        module.register_buffer(path := f"{node.name}_numbers", calls[0].results[place])
        with graph.inserting_before(node):
            numbers = graph.get_attr(path)
        numbers.meta["val"] = node.meta["val"]
        node.args, node.kwargs = (node.args[0], numbers) if writes(node.target) else (numbers,), {}
        node.target = aten.copy_.default if writes(node.target) else aten.clone.default
    module.recompile()
    return fixed_program


def _needs_no_data(node: fx.Node) -> bool:
    given = arguments(node.target, node.args, node.kwargs) if name_of(node.target) else {"p": node}
    is_layer = "train" in given or "training" in given
    if name_of(node.target).endswith(("_", "_like")) and not is_layer:
        del given["self"]  # only its shape counts
    given.pop("generator", None)
    if any(isinstance(x, fx.Node) for x in pytree.tree_leaves(given)):
        return False
    return all(isinstance(size, int) for size in node.meta["val"].shape)


class _Draws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.states: list[Tensor] = []  # of each draw's generator, before it
        self.results: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_draw(func, args, kwargs := kwargs or {}):
            return func(*args, **kwargs)
        generator = arguments(func, args, kwargs).get("generator") or torch.default_generator
        self.states.append(generator.get_state())
        self.results.append(copy.deepcopy(result := func(*args, **kwargs)))
        return result


@dataclass(frozen=True)
class _Operation:
    what: Hashable
    place: str = field(default="", compare=False)


class _Operations(TorchDispatchMode):
    """Notes all that Python hands to PyTorch, since one example may hide a change in that."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.made: list[_Operation] = []
        self._names: Any = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.made.append(_Operation((func, *self.described((args, kwargs))), _users_line()))
        result = func(*args, **(kwargs or {}))
        if func is not aten.lift_fresh.default:
            for made in filter(torch.is_tensor, pytree.tree_leaves(result)):
                self._names[made] = len(self.made)
        return result

    def described(self, tree: Any) -> Iterator[Hashable]:
        """A tensor goes by the operation that made it, or else by its contents."""
        for leaf in pytree.tree_leaves(tree):
            if not isinstance(leaf, Tensor):
                yield repr(leaf) if isinstance(leaf, int | float | str) else type(leaf).__name__
            elif leaf in self._names:
                yield self._names[leaf]
            else:
                some = leaf.detach().flatten()[:: leaf.numel() // _SAMPLES + 1]
                yield repr(some.tolist())


def _operations(trial: Trial, order: int) -> list[_Operation]:
    """With `order`, the first numbers are the least or the greatest, so that rare events show."""
    model, key = trial.model(), np.random.default_rng(0).integers(2**32, size=_WORDS, dtype="u4")
    random.setstate((3, (*key.tolist(), 0), None))
    if order:
        key = key[np.argsort([random.getrandbits(32) for _ in key])[::order]]
        random.setstate((3, (*key.tolist(), 0), None))
    np.random.set_state(("MT19937", key, 0, 0, 0.0))
    with torch.random.fork_rng([]):
        try:
            result = trial.call(model, operations := _Operations())
        except Exception as failure:
            result = type(failure)
    return [*operations.made, _Operation(tuple(operations.described(result)))]


def _users_line() -> str:
    for frame, line in traceback.walk_stack(None):
        file = PurePath(frame.f_code.co_filename)
        if not (is_torch_file(file) or file.is_relative_to(_PACKAGE)):
            return f"{file.name}:{line}: "
    return ""


def _python_states() -> Hashable:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


@contextlib.contextmanager
def _keeping_python_generators() -> Iterator[None]:
    ours, numpys = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(ours)
        np.random.set_state(numpys)
