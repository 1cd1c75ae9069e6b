"""Finds the sizes at which a dynamic program is most likely to be wrong, and inputs of them."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from castiron._ir import conditions
from castiron._ir.attention import Attention
from castiron._ir.dynamic import all_nodes, default_bounds
from castiron._ir.graph import Graph
from castiron._ir.sizes import Symbol, product, symbols
from castiron._ir.symbols import bind_symbols
from castiron._reference.model import Inputs, Model
from castiron._support.errors import CompileError
from castiron._verify.inputs import resized

Point = Mapping[Symbol, int]

_MOST_ELEMENTS = 1 << 26  # in one tensor of a probe; PyTorch holds several, some in float64


def example_point(model: Model) -> Point | None:
    """None if the example does not fit the program, which the check of its answers reports."""
    try:
        shapes = [x.shape for x in model.example]
        point = bind_symbols([value.shape for value in model.graph.inputs], shapes)
    except (IndexError, ValueError):
        return None
    found = {symbol: size for symbol, size in point.items() if isinstance(size, int)}
    holds = all(conditions.evaluate(guard.holds, found) for guard in model.graph.guards)
    return found if holds and all(s.lower <= n <= s.upper for s, n in found.items()) else None


def probe_points(model: Model) -> list[Point]:
    """Both bounds, and each way of having some sizes small while the others are large."""
    if not (example := example_point(model)):
        return []
    lowest = {symbol: max(symbol.lower, min(symbol.upper, 1)) for symbol in example}
    highest = {symbol: symbol.upper for symbol in example}
    wanted = [{symbol: symbol.lower for symbol in example}, lowest, highest]
    if len(example) > 1:
        for first in (0, 1):  # an image is then as tall as it can be, and then as wide
            wanted.append(lowest | dict(list(highest.items())[first::2]))
        *_, height, width = example
        wanted.append({**example, height: example[width], width: example[height]})
    points = [example]
    for point in wanted:
        affordable = _affordable(model.graph, point, example)
        if (found := nearest_allowed(model.graph, affordable, example)) not in points:
            points.append(found)
    return points[1:]


def _affordable(graph: Graph, wanted: Point, example: Point) -> Point:
    """`wanted`, moved towards the example until PyTorch can run it in modest memory and time."""
    nodes = list(all_nodes(graph))
    shapes = [value.shape for value in (*graph.inputs, *(x for n in nodes for x in n.outputs))]
    attentions = (node for node in nodes if isinstance(node.op, Attention))
    shapes += ((*node.output.shape[:-1], node.inputs[1].shape[-2]) for node in attentions)
    counts = [count for count in set(map(product, shapes)) if symbols(count)]
    from_data = {symbol for count in counts for symbol in symbols(count)} - example.keys()

    def largest(point: Point) -> int:
        # Data seldom picks out more than the inputs hold.
        given = (int(conditions.evaluate(product(x.shape), point)) for x in graph.inputs)
        most = max(given)
        sizes = {**{s: max(s.lower, min(s.upper, most)) for s in from_data}, **point}
        return max((int(conditions.evaluate(count, sizes)) for count in counts), default=0)

    point, budget = wanted, max(_MOST_ELEMENTS, 2 * largest(example))
    while largest(point) > budget:
        nearer = {s: min(n, max(example[s], n * 7 // 8)) for s, n in point.items()}
        if nearer == point:
            break
        point = nearer
    return point


def narrowed_ranges(model: Model) -> Iterator[str]:
    """Says where the guards keep a size from its stated bounds, and refuses if they pin it."""
    yield from model.notes
    yield from default_bounds(model.graph)
    if not (example := example_point(model)):
        return
    for symbol in model.narrowed_sizes(example):
        yield (
            f"The export holds only for {symbol.lower} <= {symbol} <= {symbol.upper}, and other "
            "sizes will be refused. If you declared more, torch.export narrowed the range: give "
            "castiron the module itself."
        )
    for symbol, reached in _reached_ends(model).items():
        guards = [guard for guard in model.graph.guards if symbol in symbols(guard.holds)]
        if _is_pinned(reached):
            raise CompileError(
                f"{symbol} is dynamic, but the export holds only where it is {example[symbol]}: "
                f"{guards[0].message}. If the model keeps tensors from an earlier call, build it "
                "afresh and export it before it is run."
            )
        for end in (end for end, found in reached.items() if found != end):
            at = {**example, symbol: end}
            broken = next(g for g in guards if not conditions.evaluate(g.holds, at))
            yield f"A call with {symbol} = {end} will be refused: {broken.message}."


def pinned_sizes(model: Model) -> list[Symbol]:
    """Those that are dynamic, though the guards allow only one value."""
    return [symbol for symbol, reached in _reached_ends(model).items() if _is_pinned(reached)]


def _reached_ends(model: Model) -> dict[Symbol, dict[int, int]]:
    """For each end of a guarded size's range, the nearest size that the guards allow."""
    example = example_point(model) or {}
    guarded = {symbol for guard in model.graph.guards for symbol in symbols(guard.holds)}
    return {
        symbol: {
            end: nearest_allowed(model.graph, {symbol: end}, example)[symbol]
            for end in (max(symbol.lower, 1), symbol.upper)
        }
        for symbol in example
        if symbol in guarded and symbol.lower != symbol.upper
    }


def _is_pinned(reached: Mapping[int, int]) -> bool:
    return len(set(reached.values())) < len(reached)


def nearest_allowed(graph: Graph, wanted: Point, example: Point) -> Point:
    """The point nearest to `wanted` that breaks no guard. What it leaves out may be anything."""
    guards = graph.guards
    point = {s: min(max(wanted.get(s, n), s.lower), s.upper) for s, n in example.items()}
    if all(conditions.evaluate(guard.holds, point) for guard in guards):
        return point
    guarded = conditions.in_order({s for guard in guards for s in symbols(guard.holds)})
    reach = int(conditions.MOST_POINTS ** (1 / max(len(guarded), 1))) // 2

    def near(symbol: Symbol) -> np.ndarray:
        start, stop = (point[symbol] + side * reach for side in (-1, 1))
        values = np.arange(max(start, symbol.lower), min(stop, symbol.upper) + 1)
        return np.union1d(values, [example[symbol]])

    candidates = {symbol: near(symbol) for symbol in guarded}
    grid = conditions.grid_of(candidates)
    distance = sum(np.abs(grid[s] - point[s]) * (1.0 if s in wanted else 1e-9) for s in guarded)
    for guard in guards:
        distance = np.where(conditions.evaluate(guard.holds, grid), distance, np.inf)
    best = np.unravel_index(np.argmin(distance), np.shape(distance))
    return point | {s: int(candidates[s][i]) for s, i in zip(guarded, best, strict=True)}


def inputs_at(model: Model, point: Point) -> Inputs:
    generator = torch.Generator().manual_seed(0)
    shapes = ([int(conditions.evaluate(n, point)) for n in x.shape] for x in model.graph.inputs)
    return [
        x if shape == list(x.shape) else resized(x, shape, generator)
        for x, shape in zip(model.example, shapes, strict=True)
    ]


def describe_point(point: Point) -> str:
    return ", ".join(itertools.starmap("{} = {}".format, point.items()))
