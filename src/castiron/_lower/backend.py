"""What a back end implements, in a subclass of `Scheduler`, to reuse all of this package."""

from abc import ABC, abstractmethod

from castiron._ir.graph import Value
from castiron._ir.sizes import Size
from castiron._lower.loops import Reader
from castiron._lower.memory import Order, View
from castiron._lower.plan import Step
from castiron._lower.requests import (
    Epilogue,
    FourierTransform,
    IndexedGemm,
    Matrices,
    Nest,
    Recurrence,
    Request,
    Select,
    Sort,
)


class Backend(ABC):
    few_channels: int  # a convolution reads this many well from any layout

    @abstractmethod
    def add_nest(self, nest: Nest, role: str) -> None:
        """Add the step that runs these loops."""

    @abstractmethod
    def add_kernel(self, request: Request, epilogue: Epilogue) -> View:
        """Add the steps that serve the request, and return where its result lies."""

    @abstractmethod
    def add_index_kernel(self, request: Sort | Select) -> View:
        """The same, for a result of dense int64 indices."""

    def add_fft(self, request: FourierTransform) -> View:
        """The same, for a float32 FFT. Without a kernel, run `ffts_as_matmuls` on the Graph."""
        raise NotImplementedError(request)

    @abstractmethod
    def add_matrix_kernel(self, request: Matrices) -> None:
        """Add the step that fills the request's result."""

    @abstractmethod
    def allocate(self, value: Value, order: Order) -> View:
        """Memory of the value's own, with any padding that kernels want."""

    @abstractmethod
    def read_table(self, table: Value, scales: Value | None = None) -> Reader:
        """Read a gather's source, perhaps from a GEMM's packing. `scales` dequantise its blocks."""

    @abstractmethod
    def reduction_chunk(self, inside: int, row: Size) -> int:
        """The terms in a partial sum, along an axis of length `row` with `inside` elements each."""

    def add_recurrence(self, request: Recurrence) -> list[View]:
        """Add a recurrent layer's steps, and return where its results lie.

        A back end with no kernel for it runs the pass `expand_recurrent` instead.
        """
        raise NotImplementedError(request)

    def add_indexed_gemm(self, request: IndexedGemm) -> View | None:
        """Add its step, and return where its result lies. With no kernel, it becomes loops."""
        return None

    def fuse_steps(self, steps: list[Step]) -> list[Step]:
        """A last chance to join a method's steps, before its arena is laid out."""
        return steps
