"""Graphs built by hand, so that a kernel gets exactly the integers that a test chooses."""

import numpy as np
import torch
from stages import bundle_of

from castiron._backends.cpu.targets import Options
from castiron._format.bundle import Dim, Method, Port
from castiron._ir.builder import Builder
from castiron._ir.graph import Graph, TensorType, Value
from castiron._reference.tensors import dtype_of, to_array, to_constant
from castiron._runtime.program import from_bundle, poison, run_ports


class Handmade(Builder):
    def __init__(self):
        super().__init__()
        self.given, self.outputs, self.wanted = {}, [], []

    def input(self, tensor):
        value = Value(TensorType(dtype_of(tensor.dtype), tuple(tensor.shape)))
        self.given[value] = tensor
        return value

    def layer(self, name, op, x, *constants, want):
        self.outputs.append(self.add(op, self.input(x), *map(to_constant, constants)))
        self.wanted.append((name, want))

    @property
    def graph(self):
        return Graph(tuple(self.given), tuple(self.nodes), tuple(self.outputs))

    @property
    def method(self):
        inputs, outputs = (
            tuple(
                Port(str(n), x.dtype, tuple(Dim(s, s) for s in x.shape)) for n, x in enumerate(xs)
            )
            for xs in (self.given, self.outputs)
        )
        return Method("forward", inputs, outputs, (), {"fixed": None})

    def bundle(self, target):
        return bundle_of(self.graph, self.method, Options(target))

    def run(self, bundle, thread_counts=(1, 3)):
        """The outputs, whose bits must not depend on the threads."""
        answers = []
        for threads in thread_counts:
            program = from_bundle(bundle, threads)
            poison(program)
            answers.append(run_ports(program, list(map(to_array, self.given.values()))))
        for first, last in zip(answers[0], answers[-1], strict=True):
            np.testing.assert_array_equal(first, last)
        return list(map(torch.from_numpy, answers[0]))
