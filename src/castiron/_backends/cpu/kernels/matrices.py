"""Sets up the kernels that are built on matrices.h."""

from castiron._backends.cpu.work import Kernel
from castiron._ir.sizes import ceil_div, product, upper
from castiron._lower.requests import Matrices
from castiron._lower.scheduler import Scheduler

_TASK_MULTIPLY_ADDS = 4096
_WITH_SCRATCH = ("eigh", "matrix_exp")  # for one more matrix


def launch(s: Scheduler, request: Matrices) -> None:
    name, operands = request.op.function, request.operands
    *batch, rows, columns = operands[-1].shape
    count, depth, elements = product(batch), operands[0].shape[-1], upper(rows * columns)
    per_task = max(_TASK_MULTIPLY_ADDS // max(elements * upper(depth), 1), 1)
    sizes = {"count": count, "rows": rows, "columns": columns, "depth": depth}
    parameters = {**sizes, "per_task": per_task, "variant": request.op.variant}
    memories = tuple(view.memory for view in (*operands, request.result))
    scratch_bytes = 8 * elements * (name in _WITH_SCRATCH)
    s.add_step(
        Kernel(name, parameters, memories, None, ceil_div(count, per_task), scratch_bytes), name
    )
