"""Random draws. Each is a pure function of a stream, which is state, and of its place in the call.

The generator is SplitMix64, whose n-th output needs no earlier one. Output `call` from the seed is
the seed of that call, whose output `number` is the seed of that draw, whose output `i` is the bits
of element `i` in row-major order. So nothing depends on threads, layout or vector width.
"""

from castiron._ir.graph import Graph, Op
from castiron._ir.sizes import Shape
from castiron._support.dtypes import DType

# The name of the state: int64s for the seed, the calls so far, and the draws so far in this call.
STREAM = "castiron_random_stream"

GAMMA = 0x9E3779B97F4A7C15 - 2**64
# Each round of mixing shifts right, takes the exclusive or, and multiplies.
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


class RandomBits(Op):
    """Takes a stream, and gives the bits of the draw that comes `number` draws on in it."""

    dtype = DType.int64

    number: int
    shape: Shape


def draws_at_random(graph: Graph) -> bool:
    return any(write.target.name == STREAM for write in graph.writes)
