"""A back end that is not the CPU's gets fusion, layout, lowering and the arena."""

import torch
from stages import captured, optimised
from torch import nn

from castiron._lower import loops
from castiron._lower.memory import temporary
from castiron._lower.planning import plan_methods
from castiron._lower.scheduler import Scheduler


class Touches(list):
    def memories(self):
        return iter(self)


class Recorder(Scheduler):
    few_channels = 0
    # This model needs none of these.
    add_index_kernel = add_matrix_kernel = read_table = reduction_chunk = None

    def add_nest(self, nest, role):
        used = (x.memory for x in loops.walk(nest.stores) if isinstance(x, loops.Load))
        self.add_step(Touches(used), "nest", role)

    def add_kernel(self, request, epilogue):
        to = epilogue.destination
        self.add_step(Touches([self.view(request.x).memory, to.memory]), type(request).__name__)
        return to

    def allocate(self, value, order):
        return temporary(value.dtype, value.shape, order)


def test_requests_carry_their_epilogues_and_share_an_arena():
    convs = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.MaxPool2d(2)
    graph = optimised(captured(nn.Sequential(*convs).eval(), torch.randn(1, 3, 6, 6)))
    (plan,) = plan_methods(Recorder, None, [graph])
    assert [(step.layer.kernel, step.layer.operators) for step in plan.steps] == [
        ("Convolution", ("conv", "relu")),
        ("Gemm", ("conv",)),
        ("nest", ("max_pool",)),
    ]
    assert plan.arena_bytes == 2 * 16 * 4 * 4 * 4
