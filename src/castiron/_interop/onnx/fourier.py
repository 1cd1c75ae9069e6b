"""Fourier transforms."""

from castiron._interop.onnx.writer import ABSENT, Writer, translates
from castiron._ir.fft import FFT, join_pairs, split_pairs
from castiron._ir.graph import Value
from castiron._passes.decompose_ffts import Parts, by_complex_transform
from castiron._support.dtypes import DType


@translates(FFT)
def _fft(w: Writer, op: FFT, *inputs: Value) -> Value:
    def transform(x: Parts) -> Parts:
        # ONNX Runtime wants a batch axis, and in float32 loses digits unless the length is 2^n.
        pairs = join_pairs(w, *x)
        batched = w.cast(w.with_rank(pairs, max(pairs.rank, 3)), DType.float64)
        axis = w.scalar(batched.rank - 2, DType.int64)
        result = w.onnx("DFT", batched, ABSENT, axis, like=batched)
        return split_pairs(w, w.reshape(w.cast(result, pairs.dtype), pairs.shape))

    return by_complex_transform(w, op, inputs, transform)
