"""The state that lowering works on: what each value is so far, and the steps made."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

import numpy as np

from castiron._format.bundle import Layer
from castiron._ir import ops
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph, Node, Value, without_repeats
from castiron._ir.sizes import Shape, Size, Symbol, lower, upper
from castiron._lower import loops
from castiron._lower.backend import Backend
from castiron._lower.control import Assign, Jump, Label, Next
from castiron._lower.fusion import find_roots, has_kernel
from castiron._lower.layout import choose_destinations, choose_orders
from castiron._lower.loops import Expr, Reader, Store
from castiron._lower.memory import Buffer, Order, Space, View, dense, row_major, temporary
from castiron._lower.packing import Packing, indices, pack
from castiron._lower.plan import Step, Work
from castiron._lower.requests import Epilogue, Nest, Request
from castiron._support.dtypes import DType
from castiron._support.spill import SpillStore

Bias = Callable[[Shape, Expr], Expr]  # adds to a kernel's accumulator at an index


class Packings(dict[Hashable, Buffer]):
    """The packed weights that methods share."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        gathers = (x for graph in graphs for x in all_nodes(graph) if isinstance(x.op, ops.Gather))
        self.tables = frozenset(node.inputs[0] for node in gathers)
        self.spill = SpillStore()


class Scheduler(Backend):
    def __init__(
        self, graph: Graph, outputs: Sequence[View], options: object, packings: Packings
    ) -> None:
        self.options = options  # the back end's own
        self.packings = packings
        self.steps: list[Step] = []
        self.orders = choose_orders(graph, self.few_channels)
        self.destinations = choose_destinations(graph, self.orders, outputs)
        self.views: dict[Value, View] = {}
        self.node: Node | None = None  # the one being lowered
        self.graph = graph
        self._roots = find_roots(graph)
        self._readers: dict[Value, Reader] = {}
        self._members: dict[Value, list[Node]] = {}
        self._waiting: dict[Value, tuple[Request, Bias]] = {}
        self._result: Expr | None = None
        self._copies: dict[tuple[Value, Order], View] = {}
        for value, root in reversed(self._roots.items()):
            self._members.setdefault(root, []).append(graph.producers[value])

    # Reading values.

    def read(self, value: Value, order: Order | None = None) -> Reader:
        """A constant is laid out in `order`, to suit its reader."""
        if value in self._readers:
            return self._readers[value]
        if value.data is not None and (distinct := without_repeats(value.data)).size == 1:
            if value.dtype == DType.bfloat16:
                distinct = (distinct.astype(np.uint32) << 16).astype(np.uint32).view(np.float32)
            return lambda _: loops.Literal(value.dtype, distinct.item())
        return functools.partial(loops.load, self.view(value, order))

    def view(self, value: Value, order: Order | None = None) -> View:
        if value.data is None:
            return self.views[value]
        data = without_repeats(value.data)
        order = self.orders[value] if order is None else order
        moving = tuple(axis for axis in order if data.shape[axis] != 1)
        buffer = self._constant((value, moving), data, order, value.dtype)
        return dense(buffer, data.shape, order).expand(value.shape)

    def constant_in_order(self, value: Value, order: Order) -> Buffer:
        """Dense, even where the value repeats."""
        assert value.data is not None
        return self._constant((value, order, "dense"), value.data, order, value.dtype)

    def _constant(self, key: Hashable, data: np.ndarray, order: Order, dtype: DType) -> Buffer:
        if data.ndim < 2 or not data.size:
            return self.weights(key, lambda: data, dtype)
        return self.packed(key, lambda: pack(data, *(indices(data.shape)[a] for a in order)), dtype)

    def copy_of(self, value: Value, order: Order) -> View:
        """The value, dense and in `order`."""
        if (value, order) not in self._copies:
            copy = self._copies[value, order] = temporary(value.dtype, value.shape, order)
            self.copy(self.view(value), copy)
        return self._copies[value, order]

    def dense_view(self, value: Value) -> View:
        view = self.view(value, order := row_major(value.rank))
        return view if view.is_dense() else self.copy_of(value, order)

    def packed(
        self, key: Hashable, describe: Callable[[], Packing], dtype: DType = DType.float32
    ) -> Buffer:
        """Layers that give the same key share one packing."""
        if key not in self.packings:
            packing = describe()
            length = packing.bytes // dtype.itemsize
            self.packings[key] = Buffer(Space.weights, dtype, length, packing=packing)
        return self.packings[key]

    def weights(
        self, key: Hashable, make: Callable[[], np.ndarray], dtype: DType = DType.float32
    ) -> Buffer:
        """The same for a small table, which a file stores as it is for each target."""
        if key not in self.packings:
            data = self.packings.spill.put(make())
            self.packings[key] = Buffer(Space.weights, dtype, data.size, data)
        return self.packings[key]

    # Making values.

    def is_fused(self, value: Value) -> bool:
        return value in self._roots

    def order_of_step(self, value: Value) -> Order:
        """The order in which the step that computes `value` most likely walks it."""
        root = self._roots.get(value, value)
        return self.destination(root).order if root.shape == value.shape else self.orders[value]

    def destination(self, value: Value) -> View:
        if value not in self.destinations:
            self.destinations[value] = self.allocate(value, self.orders[value])
        return self.destinations[value]

    def define(self, value: Value, reader: Reader) -> None:
        """Give `value` its elements. They are stored now, unless a later step computes them."""
        if self.is_fused(value):
            self._readers[value] = functools.cache(reader)
        elif value in self._waiting:
            self._launch(value, *self._waiting.pop(value), reader)
        else:
            self.views[value] = self.destination(value)
            self.fill([self.destination(value)], lambda index: [reader(index)])

    def define_by_kernel(self, value: Value, request: Request, bias: Bias = lambda _, x: x) -> None:
        """A kernel that has an epilogue waits until all of that is known."""

        def own_result(_: Shape) -> Expr:
            assert self._result is not None
            return self._result

        if self.is_fused(value):
            self._readers[value] = own_result
            self._waiting[self._roots[value]] = request, bias
        else:
            self._launch(value, request, bias, own_result)

    def _launch(self, root: Value, request: Request, bias: Bias, reader: Reader) -> None:
        def value(index: Shape, accumulator: Expr) -> Expr:
            self._result = bias(index, accumulator)
            return reader(index)

        self.views[root] = self.add_kernel(request, Epilogue(value, self.destination(root)))

    # Making steps.

    def fill(
        self, views: Sequence[View], elements: Callable[[Shape], Sequence[Expr]], role: str = ""
    ) -> None:
        """Add a loop nest that writes `views`, which have one shape. `role` names a side job."""

        def stores(index: Shape) -> list[Store]:
            return [loops.store(v, index, x) for v, x in zip(views, elements(index), strict=True)]

        self.loop_over(views[0].shape, views[0].order, stores, role)

    def loop_over(
        self,
        shape: Shape,
        order: Order,
        stores: Callable[[Shape], Sequence[Store]],
        role: str = "",
        serial: Collection[int] | None = None,
    ) -> None:
        """The `serial` axes are walked one element after another, in row-major order."""
        if any(upper(size) <= 0 for size in shape):
            return
        indices = {axis: loops.loop_index(shape[axis]) for axis in order if shape[axis] != 1}
        body = tuple(stores(tuple(indices.get(axis, 0) for axis in range(len(shape)))))
        chain = (
            None if serial is None else tuple(indices[a] for a in sorted(indices) if a in serial)
        )
        self.add_nest(Nest({i: shape[axis] for axis, i in indices.items()}, body, chain), role)

    def copy(self, source: View, destination: View) -> None:
        if not source.coincides(destination):
            self.fill([destination], lambda index: [loops.load(source, index)], "copy")

    @contextlib.contextmanager
    def repeated(self, count: Size) -> Iterator[Size]:
        """The steps that are added inside run `count` times. Gives the index of the turn."""
        index, start, end = Symbol("turn", 0, max(upper(count) - 1, 1)), Label(), Label()
        if lower(count) <= 0:
            self.add_step(Jump(end, unless=count), "branch", "loop")
        self.add_step(Assign(index, 0), "bind a size", "loop")
        self.add_step(start, "label", "loop")
        yield index
        self.add_step(Next(start, index=index, count=count), "jump", "loop")
        self.add_step(end, "label", "loop")

    def add_step(self, work: Work, kernel: str, role: str = "", share: float = 1) -> None:
        """`share` is the part of the layer's arithmetic that it does."""
        if self.node is None:
            self.steps.append(Step(work, Layer(kernel, (role,), "", "", 0)))
            return
        nodes = [*self._members.get(self.node.outputs[0], ()), self.node]
        main = next(filter(has_kernel, nodes), self.node)
        names = (role,) if role else tuple(n.op.name for n in nodes if not n.op.is_view)
        work_done = 0 if role else round(share * main.flops)
        layer = Layer(kernel, names, main.origin.module, main.origin.source, work_done)
        self.steps.append(Step(work, layer, self.node.outputs))
