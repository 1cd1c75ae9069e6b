"""Capture: where ATen ends. It turns a PyTorch model into a Graph and the way to call it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from castiron._format.bundle import Dim, Method, Port
from castiron._frontends.torch.decisions import Decision
from castiron._frontends.torch.dimensions import repair_loaded_sizes
from castiron._frontends.torch.dropped import refuse_dropped_assignments
from castiron._frontends.torch.functional import make_convertible
from castiron._frontends.torch.program import import_program
from castiron._frontends.torch.ranges import Ranges
from castiron._frontends.torch.selections import register_selections
from castiron._frontends.torch.signature import Signature, read_signature
from castiron._frontends.torch.sources import Arguments, Source
from castiron._frontends.torch.state import States, refuse_shared_memory, with_writes_trackable
from castiron._frontends.torch.strided_writes import reaches
from castiron._ir.graph import Graph, Value
from castiron._ir.sizes import Size, bounds
from castiron._support.errors import CompileError


@dataclass(frozen=True)
class Captured:
    source: Source
    signature: Signature
    graph: Graph

    def tensors(self, arguments: Arguments) -> list[torch.Tensor]:
        """The graph's inputs, for a call of the model with `arguments`."""
        leaves = pytree.tree_leaves(arguments)
        return [torch.as_tensor(leaves[place]) for place in self.signature.taken]

    def method(self, name: str) -> Method:
        signature, graph = self.signature, self.graph
        written = {write.target for write in graph.writes}

        def port(name: str, value: Value, written: bool = False) -> Port:
            dims = (_dim(size, f"{name}.shape[{axis}]") for axis, size in enumerate(value.shape))
            return Port(name, value.dtype, tuple(dims), written)

        inputs = map(
            port, signature.input_names, graph.inputs, (x in written for x in graph.inputs)
        )
        outputs = map(port, signature.output_names, graph.outputs)
        ports = (tuple(inputs), tuple(outputs))
        changes = (tuple(self._assignments()), tuple(self._reaches(written)))
        return Method(name, *ports, signature.parameters, signature.result, *changes)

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

    def _reaches(self, written: Collection[Value]) -> Iterator[dict[str, Any]]:
        for reach in reaches(self.source.program):
            port = self.signature.taken.index(reach.argument)
            if self.graph.inputs[port] in written:
                yield {"input": port, "axes": list(reach.axes), "packed": reach.is_packed}


def capture(
    sources: Collection[Source],
    outputs: Sequence[str] | None,
    whole_resizes: bool = False,
    calls_torch: bool = False,
    decisions: Sequence[Decision] = (),
    ranges: Ranges | None = None,
) -> list[Captured]:
    """Every graph has all of the state, whether or not it uses it.

    With `ranges`, the inputs have those shapes, and what the export assumed of them is guarded.
    """
    signatures = [read_signature(source.program, outputs) for source in sources]
    programs = [_convertible(source.program) for source in sources]
    states = States(programs)
    methods = [
        Captured(
            source,
            signature,
            import_program(
                source, program, signature, states, whole_resizes, calls_torch, decisions, ranges
            ),
        )
        for source, program, signature in zip(sources, programs, signatures, strict=True)
    ]
    for source in (source for source in sources if source.is_users_export):
        refuse_dropped_assignments(source.program)
    return methods


def _convertible(program: ExportedProgram) -> ExportedProgram:
    modules = (m for m in program.graph_module.modules() if isinstance(m, fx.GraphModule))
    register_selections({node.target for module in modules for node in module.graph.nodes})
    repair_loaded_sizes(program)
    program = with_writes_trackable(program)
    try:
        return make_convertible(program)
    except CompileError:
        refuse_shared_memory(program)
        raise


def _dim(size: Size, own_name: str) -> Dim:
    """A name that only says where the dimension is would say nothing."""
    lowest, highest = bounds(size)
    name = "" if isinstance(size, int) or own_name in str(size) else str(size)
    return Dim(max(lowest, 0), max(highest, 0), name)
