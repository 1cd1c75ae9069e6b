"""Enforces the guards of an export: what the tracer saw of the sizes, and built into the graph.

A .pt2 file keeps them only as Python source. That is parsed here, and never run.
"""

import ast
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from castiron._frontends.torch.decisions import Decision
from castiron._frontends.torch.frame import Frame
from castiron._frontends.torch.operator_guards import OperatorGuard, operator_guards
from castiron._frontends.torch.scalars import calculate
from castiron._frontends.torch.sources import Source
from castiron._frontends.torch.symbolic import Sizes
from castiron._ir.conditions import always, at_most, either, equal
from castiron._ir.graph import Origin
from castiron._ir.sizes import Size, symbols
from castiron._reference.tensors import Unsupported
from castiron._reference.torch_private import guard_sources, shape_env_of
from castiron._support.errors import CompileError

TRACED_FOR = "the model was exported for sizes with "

_ACCESS = re.compile(r"L((?:\[[^\]]*\])+)")


def enforce_guards(
    source: Source,
    program: ExportedProgram,
    sizes: Sizes,
    arguments: Mapping[str, Any],
    decisions: Sequence[Decision],
) -> None:
    """`program` is the source's, convertible. `arguments` are its flattened fakes, by path."""
    frame, exported = sizes.frame, source.program

    def enforce(holds: Size, text: str) -> None:
        frame.require(holds, TRACED_FOR + text, is_traced=True)

    environment = shape_env_of(exported.graph_module)
    for decision in dict.fromkeys(x for x in decisions if x.environment is environment):
        if sizes.knows(expr := decision.holds) or sizes.knows(expr := environment.replace(expr)):
            frame.origin = decision.origin
            enforce(*_translated(expr, sizes))
    frame.origin = Origin()

    guards = [*_saved_guards(exported, sizes, arguments), *_live_guards(program, sizes)]
    doubtful = [(holds, text) for holds, text in guards if not _is_idle(frame, holds, text)]
    harmless: set[Size] = set()
    replays = bool(doubtful) and not source.wants_all_guards
    for each in {id(x.graph): x for x in (exported, program)}.values() if replays else ():
        harmless |= _harmless([holds for holds, _ in guards], operator_guards(each, sizes))
    for holds, text in doubtful:
        if holds not in harmless:
            enforce(holds, text)


def guards_met(program: ExportedProgram, arguments: Mapping[str, Any]) -> Iterator[bool]:
    """Whether real `arguments`, flattened and by path, meet each of the saved guards."""
    reader = _Reader(Sizes(Frame(), {}, {}), arguments)
    for code in guard_sources(program):
        try:
            yield bool(reader.value(ast.parse(code, mode="eval").body))
        except (Unsupported, ArithmeticError):
            yield False


def _saved_guards(
    program: ExportedProgram, sizes: Sizes, arguments: Mapping[str, Any]
) -> Iterator[tuple[Size, str]]:
    for code in guard_sources(program):
        reader = _Reader(sizes, arguments)
        try:
            tree = ast.parse(code, mode="eval").body
            holds = reader.value(tree)
        except (Unsupported, SyntaxError, RecursionError) as reason:
            raise _untranslated(code, reason) from None
        yield holds + 0, reader.spell(tree)


def _live_guards(program: ExportedProgram, sizes: Sizes) -> Iterator[tuple[Size, str]]:
    """The saved form leaves out those on derived sizes, and those that a decomposition adds."""
    environment = shape_env_of(program.graph_module)
    for guard in environment.guards if environment else ():
        expr = environment.replace(guard.expr)
        # Any other symbol belongs to a nested trace, whose guards are on copies of these.
        if sizes.knows(expr):
            yield _translated(expr, sizes)


def _translated(expr: Any, sizes: Sizes) -> tuple[Size, str]:
    try:
        return sizes.translate(expr) + 0, sizes.spell(expr)
    except Unsupported as reason:
        raise _untranslated(sizes.spell(expr), reason) from None


def _is_idle(frame: Frame, holds: Size, text: str) -> bool:
    """PyTorch guards the order of strides, which it writes with max(1, size), where it cannot prove
    it. If that can change only at a size of 0 or 1, it says nothing of the model.
    """
    small = (at_most(size, 1) for size in symbols(holds) & frame.guarded if "max(1, " in text)
    return always(functools.reduce(either, small, holds))


def _harmless(guards: Sequence[Size], replayed: Sequence[OperatorGuard]) -> set[Size]:
    """A guard that comes sooner than the operators would give it is the model's own."""
    found, latest = set[Size](), -1
    for theirs in replayed:
        places = [place for place, holds in enumerate(guards) if _agree(holds, theirs.holds)]
        if places and theirs.is_harmless and (places[0] >= latest or guards[places[0]] in found):
            found.update(guards[place] for place in places)
        if places and not always(theirs.holds):
            latest = max(latest, places[0])
    return found


def _agree(left: Size, right: Size) -> bool:
    if left == right or symbols(left) != symbols(right):
        return left == right
    return always(equal(left, right))


def _untranslated(text: str, reason: Exception) -> CompileError:
    return CompileError(
        f"The export is right only where {text}, and castiron cannot check that: {reason}. "
        "Make the dimensions that it names static."
    )


class _Reader:
    def __init__(self, sizes: Sizes, arguments: Mapping[str, Any]) -> None:
        self.sizes, self.arguments = sizes, arguments
        self.paths: dict[str, str] = {}  # the user's name for each access that was read

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=bool() | int() | float() as number):
                return number
            case ast.Name(id="inf") | ast.Attribute(attr="inf"):
                return math.inf
            case ast.BinOp():
                return self._call(type(node.op).__name__, node.left, node.right)
            case ast.UnaryOp():
                return self._call(type(node.op).__name__, node.operand)
            case ast.BoolOp():
                return self._call(type(node.op).__name__, *node.values)
            case ast.IfExp():
                return self._call("where", node.test, node.body, node.orelse)
            case ast.Compare():
                sides = [node.left, *node.comparators]
                links = map(self._call, (type(op).__name__ for op in node.ops), sides, sides[1:])
                return calculate(self.sizes.frame, "and", 1, *links)
            case ast.Subscript(
                value=ast.Call(func=ast.Attribute(value=tensor, attr="size" | "stride" as what)),
                slice=ast.Constant(value=int(axis)),
            ):
                return self.sizes.size(getattr(self._argument(tensor), what)(axis))
            case ast.Call(func=ast.Attribute(value=tensor, attr="storage_offset")):
                return self.sizes.size(self._argument(tensor).storage_offset())
            case ast.Subscript() if isinstance(number := self._argument(node), int | torch.SymInt):
                return self.sizes.size(number)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), keywords=[]):
                return self._call(name, *node.args)
        raise Unsupported(f"it does not understand {ast.unparse(node)}")

    def spell(self, node: ast.expr) -> str:
        text = _ACCESS.sub(lambda found: self.paths.get(found[0], found[0]), ast.unparse(node))
        return text.replace(".size()[", ".shape[")

    def _call(self, name: str, *operands: ast.expr) -> Any:
        return calculate(self.sizes.frame, name, *map(self.value, operands))

    def _argument(self, access: ast.expr) -> Any:
        keys, node = list[Any](), access
        while isinstance(node, ast.Subscript | ast.Attribute):
            is_item = isinstance(node, ast.Subscript)
            keys.insert(0, getattr(node.slice, "value", None) if is_item else node.attr)  # type: ignore[union-attr]
            node = node.value
        path = self._path(keys) if isinstance(node, ast.Name) and node.id == "L" and keys else None
        if path is None:
            raise Unsupported(f"{ast.unparse(access)} is not one of the inputs")
        self.paths[ast.unparse(access)] = path
        return self.arguments[path]

    def _path(self, keys: list[Any]) -> str | None:
        """An argument that `*args` or `**kwargs` took has another name in the signature."""
        paths = list(self.arguments)
        parameters = list(dict.fromkeys(path.partition(".")[0] for path in paths))
        spellings = [keys, [f"{keys[0]}_{keys[1]}", *keys[2:]], keys[1:]] if keys[1:] else [keys]
        match keys:
            case ["flat_args", int(place)] if place < len(paths):
                spellings.append([paths[place]])
            case ["args", int(place), *rest] if place < len(parameters):
                spellings.append([parameters[place], *rest])
        found = (".".join(map(str, spelling)) for spelling in spellings)
        return next((path for path in found if path in self.arguments), None)
