"""A captured PyTorch model, whose expected answers come from running a copy of it."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from castiron._format.bundle import Method
from castiron._frontends.torch.float64 import run_in_float64
from castiron._frontends.torch.guards import guards_met
from castiron._frontends.torch.linalg import takes_vectors
from castiron._frontends.torch.sources import Arguments, Source, copy_arguments, copy_module
from castiron._frontends.torch.strided_writes import reaches
from castiron._ir.conditions import evaluate
from castiron._ir.draws import draws_at_random
from castiron._ir.sizes import Symbol
from castiron._reference.draws import SameDraws
from castiron._reference.matrices import SameSigns
from castiron._reference.model import Answer, Inputs, Model
from castiron._reference.sampling import checking_boxes
from castiron._reference.tensors import as_pairs, comparable, from_pairs
from castiron._reference.torch_private import pytree
from castiron._support.errors import CompileError

_Run = Callable[[nn.Module, Arguments], tuple[Any, Arguments]]


@dataclass(frozen=True)
class TorchModel(Model):
    source: Source

    @property
    def example(self) -> Inputs:
        return self._inputs(self.source.example)

    def arguments(self, inputs: Inputs) -> Arguments:
        """The example's nesting and fixed values, around these inputs."""
        leaves, nesting = pytree.tree_flatten(self.source.example)
        for place, new in zip(self.signature.taken, inputs, strict=True):
            if torch.is_tensor(leaves[place]):
                leaves[place] = from_pairs(new, leaves[place])
            elif new != leaves[place]:  # or else a Python float keeps its last digits
                leaves[place] = new.item()
        arguments: Arguments = pytree.tree_unflatten(leaves, nesting)
        return arguments

    def answers(self, calls: Iterable[Inputs]) -> Iterator[Answer]:
        return self._answers(self.source.eager(), calls, _run_eagerly)

    def float64_answers(self, calls: Iterable[Inputs]) -> Iterator[Answer]:
        return self._answers(self.source.eager(), calls, run_in_float64)

    def traced_answers(self, calls: Iterable[Inputs]) -> Iterator[Answer]:
        return self._answers(self.source.program.module(), calls, _run_eagerly)

    def narrowed_sizes(self, example: Mapping[Symbol, int]) -> list[Symbol]:
        """torch.export cuts an unnamed Dim's range to fit its guards, and keeps only the result."""

        def met(point: Mapping[Symbol, int]) -> Iterator[bool]:
            shapes = ([max(int(evaluate(n, point)), 0) for n in x.shape] for x in self.graph.inputs)
            leaves = pytree.tree_leaves(self.source.example)
            for place, shape in zip(self.signature.taken, shapes, strict=True):
                if torch.is_tensor(leaves[place]):
                    leaves[place] = torch.empty(shape, device="meta")
            paths = self.signature.argument_paths
            return guards_met(self.source.program, dict(zip(paths, leaves, strict=True)))

        def ends_at_a_guard(symbol: Symbol, bound: int, step: int) -> bool:
            at, beyond = (met({**example, symbol: size}) for size in (bound, bound + step))
            return bound > 1 and any(map(operator.gt, at, beyond))

        return [
            s
            for s in (example if self.source.is_users_export else ())
            if ends_at_a_guard(s, s.lower, -1) or ends_at_a_guard(s, s.upper, 1)
        ]

    def method(self, name: str) -> Method:
        assignments, reaching = tuple(self._assignments()), tuple(self._reaches())
        return super().method(name)._replace(assignments=assignments, reaches=reaching)

    def _inputs(self, arguments: Arguments) -> Inputs:
        leaves = pytree.tree_leaves(arguments)
        return [as_pairs(torch.as_tensor(leaves[place]).detach()) for place in self.signature.taken]

    def _answers(self, module: nn.Module, calls: Iterable[Inputs], run: _Run) -> Iterator[Answer]:
        module = self._own_copy(module)
        for call, inputs in enumerate(calls):
            arguments = copy_arguments(self.arguments(inputs))
            drawing = call if draws_at_random(self.graph) else None
            with checking_boxes(self.graph), choosing_alike(self.source.program, drawing):
                result, after = run(module, arguments)
            results, changed = pytree.tree_leaves(result), self._inputs(after)
            kept = [results[i] for i in self.signature.kept]
            kept += (changed[i] for i in self.written_inputs)
            # A result may be a view of state, which the next call changes.
            yield [comparable(x).copy() if torch.is_tensor(x) else np.array(x) for x in kept]

    def _own_copy(self, module: nn.Module) -> nn.Module:
        return copy_module(module, not self._writes_parameters(module))

    def _writes_parameters(self, module: nn.Module) -> bool:
        known = {x for s in self.graph.state for x in (s.value.name, s.initial.ctypes.data)}
        parameters = module.named_parameters(remove_duplicate=False)
        return any(name in known or tensor.data_ptr() in known for name, tensor in parameters)

    def _assignments(self) -> Iterator[dict[str, Any]]:
        signature = self.signature
        for edit in self.source.edits:
            argument, *keys = edit.keys
            name = argument if isinstance(argument, str) else signature.parameters[argument].name
            where = {"parameter": name, "keys": keys}
            if edit.result is None:
                yield where | {"input": signature.taken.index(edit.argument)}
            elif edit.result in signature.kept:
                yield where | {"output": signature.kept.index(edit.result)}
            elif edit.argument is not None:
                raise CompileError(
                    f"The model puts a result into its argument {name!r}, and `outputs` leaves "
                    "that result out. Keep it, or have the model work on a copy of the argument."
                )

    def _reaches(self) -> Iterator[dict[str, Any]]:
        for reach in reaches(self.source.program):
            if (port := self.signature.taken.index(reach.argument)) in self.written_inputs:
                flags = {"packed": reach.is_packed, "required": reach.is_required}
                yield {"input": port, "axes": list(reach.axes), **flags}


@contextlib.contextmanager
def choosing_alike(program: ExportedProgram, call: int | None) -> Iterator[None]:
    """Where PyTorch may give any of several answers, it gives the compiled program's.

    `call` counts from the initial state, and is None if the program draws no random numbers.
    """
    with contextlib.ExitStack() as modes:
        if call is not None:
            modes.enter_context(SameDraws(call))
        if takes_vectors(program):
            modes.enter_context(SameSigns())
        yield


def _run_eagerly(module: nn.Module, arguments: Arguments) -> tuple[Any, Arguments]:
    with torch.no_grad():
        return module(*arguments[0], **arguments[1]), arguments
