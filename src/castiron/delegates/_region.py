"""What a delegate is shown of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from castiron._ir.graph import Graph, Value
from castiron._support.errors import CompileError

if TYPE_CHECKING:
    from torch.export import ExportedProgram


@dataclass(frozen=True)
class Region:
    """A part of a model, weights included, that takes tensors and returns tensors.

    `examples` holds its inputs for the model's example, and at the extremes of dynamic sizes.
    A region that is only offered has none.
    """

    _graph: Graph
    examples: Sequence[list[np.ndarray]] = ()

    @property
    def operators(self) -> list[str]:
        """In the order in which they run, named as `castiron inspect` names them."""
        return [node.op.name for node in self._graph.nodes]

    @property
    def inputs(self) -> list[tuple[str, tuple[int | str, ...]]]:
        """Each one's dtype and shape. A dynamic size is text."""
        return list(map(_type, self._graph.inputs))

    @property
    def outputs(self) -> list[tuple[str, tuple[int | str, ...]]]:
        return list(map(_type, self._graph.outputs))

    def onnx(self, precision: str = "float32") -> bytes:
        """An ONNX model, whose ports are `input0`, `input1`, ... and `output0`, ...

        With `float16` its layers compute in that; its ports keep their types.
        """
        from castiron._interop.onnx.halves import in_half_precision
        from castiron._interop.onnx.model import to_model

        check_precision(precision)
        graph = in_half_precision(self._graph) if precision == "float16" else self._graph
        model = to_model(
            graph, port_names("input", len(graph.inputs)), port_names("output", len(graph.outputs))
        )
        if model.is_large:
            raise CompileError("a region's weights must fit in 2 GiB; split it with keep_modules")
        return model.serialised()

    def exported(self) -> "ExportedProgram":
        """An exported program of core operators. A region that is only offered has none."""
        from castiron._interop.pte.calls import Calls, exported
        from castiron._interop.pte.rewrites import for_executorch
        from castiron._reference.tensors import to_tensor

        if not self.examples:
            raise CompileError("Region.exported needs examples, so call it only in `compile`.")
        graph = for_executorch(self._graph)
        example = map(to_tensor, self.examples[0], (value.dtype for value in graph.inputs))
        return exported(Calls(graph), graph, list(example))


def port_names(role: str, count: int) -> list[str]:
    return [f"{role}{place}" for place in range(count)]


def check_precision(precision: str) -> None:
    if precision not in ("float32", "float16"):
        raise CompileError(f"A delegate's precision is float32 or float16; got {precision!r}.")


def _type(value: Value) -> tuple[str, tuple[int | str, ...]]:
    return value.dtype.name, tuple(n if isinstance(n, int) else str(n) for n in value.shape)
