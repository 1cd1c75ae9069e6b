"""Lets an embedding read its rows from the packed weights of a linear layer that is tied to it."""

from castiron._backends.cpu.kernels import direct
from castiron._backends.cpu.kernels.common import CpuScheduler
from castiron._backends.cpu.kernels.microkernels import FLOAT32, choose_microkernel
from castiron._backends.cpu.kernels.split_k import KSlice
from castiron._backends.cpu.kernels.tiles import choose_tile
from castiron._ir import ops
from castiron._ir.graph import Value
from castiron._ir.quantised import LowPrecisionLinear
from castiron._ir.sizes import Shape, product
from castiron._lower import loops
from castiron._lower.fusion import has_kernel
from castiron._lower.loops import Expr, Reader


def reader(s: CpuScheduler, table: Value) -> Reader | None:
    linears = (x for x in s.graph.users[table] if x and isinstance(x.op, ops.Linear))
    layer = next((x for x in linears if has_kernel(x) and x.inputs[1] is table), None)
    if table.data is None or layer is None:
        return None
    kind = FLOAT32
    if isinstance(layer.op, LowPrecisionLinear):
        kind = choose_microkernel(layer.inputs[0].dtype, table.data, s.target)
    if kind.weight_bits != 8 * table.dtype.itemsize:
        return None
    rows = product(layer.inputs[0].shape[:-1])
    pack = direct.constant_panels(s, table, KSlice.whole(table), kind=kind)
    packed = pack(choose_tile(rows, table.shape[0], s.target, microkernel=kind))
    width, together = packed.width, kind.side * kind.per_word
    panel = packed.panel_pitch * 4 // table.dtype.itemsize

    def element(index: Shape) -> Expr:
        row, column = index
        entry = column // together * width + row % width
        place = row // width * panel + entry * together + column % together
        return loops.Load(table.dtype, packed.memory, place)

    return element
