"""Random bits, in the loop form. What depends only on the stream is computed outside the loops."""

from castiron._ir.draws import GAMMA, ROUNDS, RandomBits
from castiron._ir.graph import Node
from castiron._ir.sizes import dot, product
from castiron._lower.loops import Expr, apply, number
from castiron._lower.lowering.registry import lowers
from castiron._lower.scheduler import Scheduler


@lowers(RandomBits)
def random_bits(s: Scheduler, op: RandomBits, node: Node) -> None:
    read = s.read(node.inputs[0])
    seed, call, drawn = (read((place,)) for place in range(3))
    key = _split_mix(_split_mix(seed, call), drawn + op.number)
    strides = [product(op.shape[axis + 1 :]) for axis in range(len(op.shape))]
    s.define(node.output, lambda index: _split_mix(key, number(dot(index, strides))))


def _split_mix(seed: Expr, place: Expr) -> Expr:
    x = seed + (place + 1) * GAMMA
    for shift, factor in ROUNDS:
        high = apply("bitwise_and", apply("bitwise_right_shift", x, shift), 2 ** (64 - shift) - 1)
        x = apply("bitwise_xor", x, high) * factor
    return x
