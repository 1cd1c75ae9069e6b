"""Fourier transforms. Those that a back end has no kernel for have become matrix products."""

from castiron._ir.fft import FFT
from castiron._ir.graph import Node
from castiron._ir.sizes import product, upper
from castiron._lower.lowering.registry import lowers
from castiron._lower.requests import FourierTransform
from castiron._lower.scheduler import Scheduler


@lowers(FFT)
def fft(s: Scheduler, op: FFT, node: Node) -> None:
    to = s.destination(node.output)
    is_empty = upper(product(node.output.shape)) <= 0
    s.views[node.output] = to if is_empty else s.add_fft(FourierTransform(op, node.inputs, to))
