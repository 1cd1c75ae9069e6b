"""Runs one region of a graph: in castiron where it can, and otherwise in PyTorch."""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from castiron._reference.torch_private import compile_lock, is_transforming, is_wrapper_subclass
from castiron._support.errors import CompileError, Error, InputError, RunError
from castiron._torch_compile.gradients import Differentiable
from castiron._torch_compile.options import Options
from castiron._torch_compile.partition import partition, results_of
from castiron._torch_compile.programs import Compiled, Programs, Sizing, bounds_for
from castiron._torch_compile.survey import facts_of
from castiron._torch_compile.weights import Weights

log = logging.getLogger("castiron.torch_compile")

_MOST_PROGRAMS = 8  # for different sizes; any others run in PyTorch


def with_regions(
    module: fx.GraphModule, options: Options, excluded: Collection[fx.Node] = ()
) -> fx.GraphModule:
    def runner_of(part: fx.GraphModule) -> Callable[..., Any]:
        region = _Region(part, options)

        def castiron_region(*inputs: Any) -> Any:  # fx calls only functions, by their names
            return region.run(inputs)

        return castiron_region

    return partition(module, runner_of, excluded)


class _Region:
    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self._module, self._options = module, options
        self._inputs = module.graph.find_nodes(op="placeholder")
        places = {place for place, node in enumerate(self._inputs) if facts_of(node).is_weight}
        self._weights = Weights(places)
        self._differentiable = Differentiable(module.forward, places, _requires_grad(module.graph))
        self._numbers: dict[int, Any] = {
            place: None for place, node in enumerate(self._inputs) if facts_of(node).is_number
        }
        self._sizing = Sizing.INDEPENDENT
        self._fallback: Callable[..., Any] = module.forward
        self._is_abandoned = False
        self._lock = threading.RLock()

    def run(self, inputs: Sequence[Any]) -> Any:
        if torch.is_autocast_enabled("cpu") or is_transforming():
            return self._module.forward(*inputs)
        with self._lock:
            program = None if self._is_abandoned else self._program_for(inputs)
        if program:
            # Where a program refuses a call, PyTorch answers it, or raises its own error.
            with contextlib.suppress(InputError, RunError):
                if torch.is_grad_enabled() and any(self._differentiable.requires_grad):
                    return self._differentiable(program, inputs)
                return program(*inputs)
        return self._fallback(*inputs)

    def _program_for(self, inputs: Sequence[Any]) -> Compiled | None:
        if varying := self._varying_numbers(inputs):
            return self._leave_to_torch(self._readers(varying), "a number that it takes varies")
        programs = self._weights.programs_for(inputs)
        if (program := programs.find(inputs)) or len(programs) >= _MOST_PROGRAMS:
            return program
        with compile_lock:  # Dynamo and torch.export both keep their state in globals
            return self._compile(inputs, programs)

    def _varying_numbers(self, inputs: Sequence[Any]) -> list[int]:
        """A program has the numbers of the first call. Their text tells -0.0 from 0.0."""
        for place, first in self._numbers.items():
            self._numbers[place] = first or repr(inputs[place])
        return [place for place, first in self._numbers.items() if first != repr(inputs[place])]

    def _compile(self, inputs: Sequence[Any], programs: Programs) -> Compiled | None:
        constants = self._weights.constants
        others = (place for place in range(len(inputs)) if place not in constants)
        if wrapped := [place for place in others if is_wrapper_subclass(inputs[place])]:
            why = "it takes a tensor subclass that is no constant"
            return self._leave_to_torch(self._readers(wrapped), why)
        bounds = bounds_for(self._module, inputs, self._sizing)
        try:
            program = Compiled(self._module, inputs, constants, bounds, self._options)
        except Error as error:
            names = (
                [x.get("name") for x in error.refused] if isinstance(error, CompileError) else []
            )
            if refused := [node for node in self._module.graph.nodes if node.name in names]:
                return self._leave_to_torch(refused, str(error))
            if any(sizes.lowest < sizes.highest for sizes in bounds.values()):
                equal = bounds_for(self._module, inputs, Sizing.EQUAL).values()
                may_equate = self._sizing is Sizing.INDEPENDENT and any(x.name for x in equal)
                self._sizing = Sizing.EQUAL if may_equate else Sizing.FIXED
                log.info("A region is compiled for %s sizes: %s", self._sizing.name.lower(), error)
                return self._compile(inputs, programs)
            log.warning("castiron leaves a part of the model to PyTorch: %s", error)
            self._is_abandoned = True
            return None
        log.info("Compiled a region of %d calls.", len(self._calls()))
        programs.append(program)
        return program

    def _leave_to_torch(self, nodes: Collection[fx.Node], why: str) -> Compiled | None:
        """What lies between these nodes becomes regions of its own."""
        log.info("%s stay in PyTorch: %s", ", ".join(node.name for node in nodes), why)
        self._fallback = with_regions(self._module, self._options, nodes).forward
        self._is_abandoned, self._weights = True, Weights(())
        return None

    def _readers(self, places: Collection[int]) -> list[fx.Node]:
        return [user for place in places for user in self._inputs[place].users]

    def _calls(self) -> list[fx.Node]:
        return [node for node in self._module.graph.nodes if node.op.startswith("call")]


def _requires_grad(graph: fx.Graph) -> list[bool]:
    """Of each result. One that needed no gradient when it was made may need one after a write."""
    written = (facts_of(node) for node in graph.nodes if facts_of(node).writes)
    tracked = frozenset().union(*(x.writes for x in written if x.requires_grad))
    results = map(facts_of, results_of(graph))
    return [x.requires_grad or bool(x.storages & tracked) for x in results]
