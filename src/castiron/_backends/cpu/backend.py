"""The CPU's answers to what lowering asks of a back end."""

from castiron._backends.cpu import line_buffering
from castiron._backends.cpu.kernels import (
    attention,
    block_quantised,
    convolution,
    decode_attention,
    fft,
    gemm,
    indexed_gemm,
    indices,
    int16,
    low_precision,
    matrices,
    recurrent,
    tied,
    weight_only,
)
from castiron._backends.cpu.kernels.common import CpuScheduler
from castiron._backends.cpu.nests import tile_nest
from castiron._ir import ops
from castiron._ir.graph import Node, Value
from castiron._ir.quantised import LowPrecisionConv
from castiron._ir.sizes import Size
from castiron._lower import requests
from castiron._lower.loops import Reader
from castiron._lower.memory import Order, View, temporary
from castiron._lower.plan import Step
from castiron._support.dtypes import DType

# Terms in a partial sum: when the reduced axes are innermost, and when other axes lie inside them.
_CONTIGUOUS_CHUNK = 4096
_FEWEST_STRIDED, _MOST_STRIDED = 64, 256


class CpuBackend(CpuScheduler):
    few_channels = 4

    def add_nest(self, nest: requests.Nest, role: str) -> None:
        tiled = tile_nest(nest, self.target.lanes)
        kind = "transposing " if tiled.transposing else "vector " * tiled.vectorised
        self.add_step(tiled, "ordered loops" if tiled.ordered else f"{kind}loops", role)

    def add_kernel(self, request: requests.Request, epilogue: requests.Epilogue) -> View:
        match request:
            case requests.Gemm():
                return gemm.linear(self, request, epilogue)
            case requests.BatchedGemm():
                return gemm.batched(self, request, epilogue)
            case requests.Convolution():
                return convolution.launch(self, request, epilogue)
            case requests.LowPrecisionLayer():
                return low_precision.launch(self, request, epilogue)
            case requests.Int16Gemm():
                return int16.launch(self, request, epilogue)
            case requests.BlockQuantisedGemm():
                return block_quantised.launch(self, request, epilogue)
            case requests.WeightOnlyGemm():
                return weight_only.launch(self, request, epilogue)
        if decode_attention.suits(self, request):
            return decode_attention.launch(self, request, epilogue)
        return attention.launch(self, request, epilogue)

    def add_index_kernel(self, request: requests.Sort | requests.Select) -> View:
        if isinstance(request, requests.Sort):
            return indices.sort(self, request)
        return indices.select(self, request)

    def add_recurrence(self, request: requests.Recurrence) -> list[View]:
        return recurrent.launch(self, request)

    def add_indexed_gemm(self, request: requests.IndexedGemm) -> View:
        return indexed_gemm.launch(self, request)

    def add_fft(self, request: requests.FourierTransform) -> View:
        return fft.launch(self, request)

    def add_matrix_kernel(self, request: requests.Matrices) -> None:
        matrices.launch(self, request)

    def allocate(self, value: Value, order: Order) -> View:
        for axis in order:
            if padding := self._padding(value, order, axis):
                padded = ops.with_axis(value.shape, axis, value.shape[axis] + padding)
                return temporary(value.dtype, padded, order).slice(axis, 0, value.shape[axis])
        return temporary(value.dtype, value.shape, order)

    def read_table(self, table: Value, scales: Value | None = None) -> Reader:
        if scales:
            return block_quantised.reader(self, table, scales)
        return tied.reader(self, table) or self.read(table)

    def reduction_chunk(self, inside: int, row: Size) -> int:
        if inside <= 1:
            return _CONTIGUOUS_CHUNK
        if isinstance(row, int) and _FEWEST_STRIDED // 2 <= row <= 2 * _MOST_STRIDED:
            return row  # the reduction can then be line-buffered with the layer before it
        return min(max(_CONTIGUOUS_CHUNK // inside, _FEWEST_STRIDED), _MOST_STRIDED)

    def fuse_steps(self, steps: list[Step]) -> list[Step]:
        return line_buffering.fuse_by_lines(steps, self.target)

    def _padding(self, value: Value, order: Order, axis: int) -> int:
        """A low-precision convolution reads its pixels by whole words. And rows that are a multiple
        of 1 KB apart fight over a few cache sets. A window loads a pixel's vectors many times, so
        they should not straddle cache lines."""
        users = [user.op for user in self.graph.users[value] if user]
        length, size = value.shape[axis], value.dtype.itemsize
        is_convolved = any(isinstance(op, LowPrecisionConv) for op in users)
        if (
            is_convolved
            and axis == order[-1] == 1
            and isinstance(length, int)
            and length * size % 4
        ):
            return -length % (4 // size)
        if axis == order[-1] == 1 and value.dtype == DType.float32 and isinstance(length, int):
            spare = -length % self.target.lanes
            if 0 < spare <= length // 3 and self._only_windows_read(value):
                return spare
        moving = [a for a in order if value.shape[a] != 1]
        collides = len(moving) > 1 and axis == moving[-1] and length * size % 1024 == 0
        return 64 // size if collides and not any(isinstance(x, ops.Reshape) for x in users) else 0

    def _only_windows_read(self, value: Value) -> bool:
        def reads(user: Node | None) -> bool:
            if user and isinstance(user.op, ops.Slice):
                return self._only_windows_read(user.output)
            return bool(user and isinstance(user.op, ops.Conv) and not user.op.is_pointwise)

        return all(map(reads, self.graph.users[value]))
