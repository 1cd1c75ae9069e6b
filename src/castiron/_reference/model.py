"""What a front end gives the compiler: a Graph, a signature, and a source of expected answers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from torch import Tensor

from castiron._format.bundle import Dim, Method, Parameter, Port, Tree
from castiron._ir.graph import Graph, Value
from castiron._ir.sizes import Size, Symbol, bounds
from castiron._support.errors import CompileError

Inputs = Sequence[Tensor]  # of one call, in the graph's order
Answer = list[np.ndarray]  # of one call: the outputs, then the inputs that it changes


@dataclass(frozen=True)
class Signature:
    """How the model's nested arguments and results map to the graph's inputs and outputs."""

    parameters: tuple[Parameter, ...]
    input_names: tuple[str, ...]
    taken: tuple[int, ...]  # each input's place among the model's flattened arguments
    argument_paths: tuple[str, ...]  # of all of those, fixed ones too
    result: Tree
    output_names: tuple[str, ...]
    kept: tuple[int, ...]  # each output's place among the model's flattened results
    complex_ports: frozenset[int] = frozenset()  # counted among the inputs, and then the outputs


def chosen_outputs(
    outputs: Sequence[str], known: Collection[str], listed: Iterable[str]
) -> list[str]:
    """The names in the user's `outputs`. A refusal offers those of `listed`."""
    names = [str(outputs)] if isinstance(outputs, str | int) else list(map(str, outputs))
    unknown = ", ".join(name for name in names if name not in known)
    if not names or not set(names) <= set(known):
        problem = f"has no output named {unknown}" if names else "needs an output"
        raise CompileError(f"The model {problem}. Its outputs are: {', '.join(listed)}.")
    return names


@dataclass(frozen=True)
class Model(ABC):
    framework: ClassVar[str] = "PyTorch"  # whose answers are expected, as messages name it

    graph: Graph
    signature: Signature
    notes: tuple[str, ...] = field(default=(), kw_only=True)  # of sizes that will be refused

    @property
    @abstractmethod
    def example(self) -> Inputs:
        """Inputs that the model takes. Made-up ones are derived from them."""

    @abstractmethod
    def answers(self, calls: Iterable[Inputs]) -> Iterator[Answer]:
        """From the model's own framework, for calls in a row from the initial state.

        Neither the model nor the inputs change.
        """

    def float64_answers(self, calls: Iterable[Inputs]) -> Iterator[Answer]:
        """They show how much of `answers` is rounding. There are none by default."""
        return iter(())

    def traced_answers(self, calls: Iterable[Inputs]) -> Iterator[Answer]:
        """From the trace that the graph was read from, to tell its faults from castiron's."""
        return self.answers(calls)

    def following(self, earlier: Inputs, inputs: Inputs) -> Inputs:
        """Made-up `inputs`, changed so that they can come next after a call with `earlier`."""
        return inputs

    def typical_calls(self) -> Sequence[Inputs]:
        """Inputs like real ones, each from the initial state, if the model can make them up."""
        return []

    def narrowed_sizes(self, example: Mapping[Symbol, int]) -> list[Symbol]:
        """Those whose range may be less than the user declared. `example` has their values."""
        return []

    @property
    def written_inputs(self) -> list[int]:
        targets = {write.target for write in self.graph.writes}
        return [i for i, value in enumerate(self.graph.inputs) if value in targets]

    def method(self, name: str) -> Method:
        """The signature as a file holds it."""
        signature, graph, written = self.signature, self.graph, self.written_inputs
        pairs = enumerate(zip(signature.input_names, graph.inputs, strict=True))
        inputs = tuple(_port(*pair, place in written) for place, pair in pairs)
        outputs = tuple(map(_port, signature.output_names, graph.outputs))
        method = Method(name, inputs, outputs, signature.parameters, signature.result)
        return method.with_complex_ports(signature.complex_ports)


def _port(name: str, value: Value, written: bool = False) -> Port:
    dims = (_dim(size, f"{name}.shape[{axis}]") for axis, size in enumerate(value.shape))
    return Port(name, value.dtype, tuple(dims), written)


def _dim(size: Size, own_name: str) -> Dim:
    """A name that only says where the dimension is would say nothing."""
    lowest, highest = bounds(size)
    name = "" if isinstance(size, int) or own_name in str(size) else str(size)
    return Dim(max(lowest, 0), max(highest, 0), name)
