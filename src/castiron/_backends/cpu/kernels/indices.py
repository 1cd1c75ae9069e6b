"""Sets up sort.h, nonzero.h and nms.h."""

from castiron._backends.cpu.kernels.constants import LIMITS
from castiron._backends.cpu.work import Kernel
from castiron._ir.dynamic import NMS
from castiron._ir.sizes import ceil_div, product, upper
from castiron._lower.memory import View, temporary
from castiron._lower.requests import Select, Sort
from castiron._lower.scheduler import Scheduler
from castiron._support.dtypes import DType

_TASK_KEYS = 1024


def sort(s: Scheduler, request: Sort) -> View:
    *batch, length = request.keys.shape
    rows, count, per_task = product(batch), request.count, max(_TASK_KEYS // upper(length), 1)
    places = temporary(DType.int64, (*batch, count))
    parameters = {"rows": rows, "length": length, "count": count, "rows_per_task": per_task}
    operands = (request.keys.memory, places.memory)
    s.add_step(Kernel("sort", parameters, operands, None, ceil_div(rows, per_task)), "heap sort")
    return places


def select(s: Scheduler, request: Select) -> View:
    name, room = ("nms", LIMITS["NMS_ROOM"]) if isinstance(request.op, NMS) else ("nonzero", 1)
    length = request.operands[0].shape[0]
    result = temporary(DType.int64, (room * length + 1,))
    operands = tuple(view.memory for view in (*request.operands, result))
    s.add_step(Kernel(name, {"length": length}, operands, None, 1), name)
    return result
