"""A GPU's answers to what lowering asks of a back end."""

from dataclasses import replace

from castiron._backends.cpu.kernels import matrices
from castiron._backends.cuda.concurrency import in_waves
from castiron._backends.cuda.fusion import fuse_nests
from castiron._backends.cuda.grids import map_to_threads
from castiron._backends.cuda.kernels import attention, depthwise, gemm, indices
from castiron._backends.cuda.kernels.common import in_chunks
from castiron._backends.cuda.work import Grid, Launch, OnHost
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.sizes import Size
from castiron._lower import requests
from castiron._lower.control import DelegateCall
from castiron._lower.loops import Reader, apply
from castiron._lower.memory import Order, View, temporary
from castiron._lower.plan import Step
from castiron._lower.scheduler import Scheduler

# Terms in a partial sum: when the reduced axes are innermost, and when other axes lie inside them.
_CONTIGUOUS_CHUNK, _STRIDED_CHUNK = 8192, 1024


class CudaBackend(Scheduler):
    few_channels = 0

    def add_nest(self, nest: requests.Nest, role: str) -> None:
        self.add_step(Grid.of(nest), "loops" if nest.serial is None else "ordered loops", role)

    def add_kernel(self, request: requests.Request, epilogue: requests.Epilogue) -> View:
        match request:
            case requests.Gemm():
                gemm.linear(self, request.x, request.axis, request.weight, epilogue)
            case requests.BatchedGemm():
                gemm.batched(self, request, epilogue)
            case requests.Convolution():
                self._layer(request.op, request.x, request.weight, epilogue)
            case requests.LowPrecisionLayer(op, x, weight, bias, scale):
                axis, factor, offset = op.channel_axis, self.read(scale), self.read(bias)
                scaled = epilogue.after(
                    lambda i, y: apply("mul_add", y, factor((i[axis],)), offset((i[axis],)))
                )
                self._layer(op, x, weight, scaled)
            case requests.FusedAttention():
                attention.launch(self, request, epilogue)
            case _:
                raise NotImplementedError(request)
        return epilogue.destination

    def add_index_kernel(self, request: requests.Sort | requests.Select) -> View:
        if isinstance(request, requests.Sort):
            return indices.sort(self, request)
        return indices.select(self, request)

    def add_matrix_kernel(self, request: requests.Matrices) -> None:
        matrices.launch(self, request)
        indices.on_host(self, request.operands, request.result)

    def allocate(self, value: Value, order: Order) -> View:
        """A kernel reads its input by chunks."""
        users = (user for user in self.graph.users[value] if user)
        is_read = any(x.op.is_matmul and x.inputs[0] is value for x in users)
        return (in_chunks if is_read else temporary)(value.dtype, value.shape, order)

    def read_table(self, table: Value, scales: Value | None = None) -> Reader:
        assert scales is None
        return self.read(table)

    def reduction_chunk(self, inside: int, row: Size) -> int:
        return _CONTIGUOUS_CHUNK if inside <= 1 else _STRIDED_CHUNK

    def fuse_steps(self, steps: list[Step]) -> list[Step]:
        return list(in_waves(list(map(_placed, fuse_nests(steps)))))

    def _layer(self, op: ops.Op, x: Value, weight: Value, epilogue: requests.Epilogue) -> None:
        if not isinstance(op, ops.Conv) or op.is_pointwise:
            gemm.linear(self, x, op.channel_axis % x.rank, weight, epilogue)
        elif ops.is_depthwise(op, weight):
            depthwise.launch(self, op, x, weight, epilogue)
        else:
            gemm.convolution(self, op, x, weight, epilogue)


def _placed(step: Step) -> Step:
    """On the GPU's threads, or on the host, which its label then says."""
    work = step.work
    if isinstance(work, Launch):
        return replace(step, work=map_to_threads(work)) if isinstance(work, Grid) else step
    if isinstance(work, DelegateCall):
        work = OnHost(work, work.inputs, work.outputs)
    return replace(step, work=work, layer=replace(step.layer, kernel=f"host {step.layer.kernel}"))
