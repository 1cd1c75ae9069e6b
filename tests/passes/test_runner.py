"""A pass that fails, or leaves a malformed graph, is named in an InternalError."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import castiron
from castiron._ir import ops
from castiron._ir.builder import Builder
from castiron._ir.dynamic import Branch, map_nested
from castiron._ir.graph import Graph, TensorType, Value
from castiron._passes import optimise
from castiron._support.dtypes import DType

MATRIX = TensorType(DType.float32, (2, 3))


def chain():
    b, x = Builder(), Value(MATRIX)
    y = b.apply("exp", b.permute(x, (1, 0)))
    return Graph((x,), tuple(b.nodes), (y,))


def branching():
    b, test, x, arm = Builder(), Value(TensorType(DType.bool, ())), Value(MATRIX), chain()
    y = b.add(Branch(arm, arm, (arm.outputs[0].type,), ()), test, x)
    return Graph((test, x), tuple(b.nodes), (y,))


def with_first(graph, **changes):
    return replace(graph, nodes=(replace(graph.nodes[0], **changes), *graph.nodes[1:]))


FAULTS = {
    "exp reads .* not defined": lambda g: replace(g, nodes=g.nodes[::-1]),
    "end reads .* not defined": lambda g: replace(g, nodes=g.nodes[:1]),
    "defines a value again": lambda g: replace(g, nodes=g.nodes * 2),
    r"gives float32\[2, 3\]": lambda g: with_first(g, op=ops.Permute((0, 1))),
    "gives int8": lambda g: with_first(g, inputs=(Value(INT8, np.zeros((2, 3), np.int8)),)),
    "whose data is": lambda g: with_first(g, inputs=(Value(MATRIX, np.zeros(6, np.float32)),)),
    "IndexError": lambda g: g.nodes[2],
}
INT8 = replace(MATRIX, dtype=DType.int8)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_names_its_pass(message, nested):
    def planted(graph):
        return map_nested(graph, FAULTS[message]) if nested else FAULTS[message](graph)

    passes = (*optimise.PASSES[:2], planted, *optimise.PASSES[2:])
    with pytest.raises(castiron.InternalError, match=f"(?s)The pass planted failed.*{message}"):
        optimise.run_passes(branching() if nested else chain(), passes)


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ("outputs have changed", lambda g: replace(g, outputs=g.inputs[1:])),
        ("other inputs", lambda g: with_first(g, inputs=g.inputs[::-1])),
    ],
)
def test_a_pass_must_keep_the_types_at_a_graphs_edges(message, fault):
    with pytest.raises(castiron.InternalError, match=message):
        optimise.run_passes(branching(), [fault])


def test_a_handler_of_compile_errors_catches_it(monkeypatch):
    def broken(graph):
        raise KeyError("lost")

    monkeypatch.setattr(optimise, "PASSES", (broken,))
    with pytest.raises(castiron.CompileError, match=r"broken failed.*fault in cast") as caught:
        castiron.compile(torch.nn.ReLU().eval(), (torch.ones(2),))
    assert isinstance(caught.value.__cause__, KeyError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
