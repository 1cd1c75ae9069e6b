"""Capture: where ATen ends. It turns a PyTorch model into a Graph and the way to call it."""

from collections.abc import Sequence
from dataclasses import dataclass

from castiron._capture.functional import make_convertible
from castiron._capture.importer import import_program
from castiron._capture.signature import Signature, read_signature
from castiron._capture.sources import Source
from castiron._container.bundle import Dim, Method, Port
from castiron._graph.graph import Graph, Value
from castiron._graph.sizes import bounds


@dataclass(frozen=True)
class Captured:
    source: Source
    signature: Signature
    graph: Graph

    def method(self, name: str) -> Method:
        signature, graph = self.signature, self.graph
        written = {write.target for write in graph.writes}

        def port(name: str, value: Value, written: bool = False) -> Port:
            dims = (Dim(*bounds(n), "" if isinstance(n, int) else str(n)) for n in value.shape)
            return Port(name, value.dtype, tuple(dims), written)

        inputs = map(
            port, signature.input_names, graph.inputs, (x in written for x in graph.inputs)
        )
        outputs = map(port, signature.output_names, graph.outputs)
        return Method(name, tuple(inputs), tuple(outputs), signature.parameters, signature.result)


def capture(source: Source, outputs: Sequence[str] | None = None) -> Captured:
    signature = read_signature(source.program, outputs)
    graph = import_program(make_convertible(source.program), signature.kept)
    return Captured(source, signature, graph)
