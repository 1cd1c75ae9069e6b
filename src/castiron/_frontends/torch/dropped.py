"""Finds the signs that a user's own export dropped `self.hidden = new`.

torch.export keeps such an assignment only for a buffer of the top module, and not with
`strict=True`. What may be left of another is its source line, or a result that nothing uses.
"""

import ast
import functools
import linecache
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from castiron._frontends.torch.aliases import base_of, writes
from castiron._frontends.torch.origins import is_torch_file, origin_of
from castiron._reference.tensors import fits
from castiron._reference.torch_private import name_of
from castiron._support.errors import CompileError

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(.*)')
_TARGETS = re.compile(r"\s*((?:[\w.,()\[\] ]+=(?!=))+)")
_ATTRIBUTE = re.compile(r"\bself\.([\w.]+?)(?:\.data)?(?=[ ,)=])")
# As `self.table = self.table.to(x.device)`, which a second call does not change.
_CAST = re.compile(r"\s*(self\.[\w.]+) = \1(\.(to|type|type_as|float|cpu|cuda|detach)\([^()]*\))+$")

Sign = tuple[str, str, str]  # the tensor's name, the place, and what is there


def refuse_dropped_assignments(program: ExportedProgram) -> None:
    _refuse_assigned_data(program)
    kept = _read_and_never_written(program)
    varying = {
        node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs
    }
    for node in program.graph.nodes if kept else ():
        if varying.intersection(node.all_input_nodes):
            varying.add(node)
        signs = list(_assignments(node, kept, node in varying))
        if node in varying and node.op == "call_function" and not node.users:
            signs += _unused_result(program, node, kept)
        for name, place, what in signs:
            raise CompileError(
                f"{place}: {what}, but the program never changes {name!r}. torch.export drops an "
                "assignment in a submodule, to a plain attribute, or with strict=True. Write "
                f"self.{name.rpartition('.')[2]}.copy_(new) and export again, or give the module "
                "to castiron.compile."
            )


def _refuse_assigned_data(program: ExportedProgram) -> None:
    """All that is left of `old.data = new` is PyTorch's test of whether that is allowed."""
    names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    for node in program.graph.nodes:
        if name_of(node.target) != "_has_compatible_shallow_copy_type":
            continue
        old, new = node.args
        is_cast = new.all_input_nodes == [old] and str(new.target).startswith("aten.to.")
        is_same = new is old or (is_cast and fits(old.meta["val"], new.meta["val"]))
        is_note = names.get(old.name) and len(old.users) == 1
        if not (is_same or is_note):
            what = repr(names[old.name]) if names.get(old.name) else "that tensor"
            place = f"{origin}: " if str(origin := origin_of(node)) else ""
            raise CompileError(
                f"{place}the model assigns to a tensor's .data, but the program never "
                f"changes {what}. torch.export drops such an assignment. Write tensor.copy_(new) "
                "and export again, or give the module to castiron.compile."
            )


def _assignments(node: fx.Node, kept: Mapping[str, fx.Node], is_varying: bool) -> Iterator[Sign]:
    frames, modules = _frames(node), _modules(node)
    read = [name for name, stored in kept.items() if stored in node.all_input_nodes]
    for place, (file, number, line) in enumerate(frames):
        if is_torch_file(PurePath(file)):
            continue
        statements = [(number, line), *(_always_run(file, number, line) if read else ())]
        owners = modules[place : place + 1] if len(frames) == len(modules) else ["", *modules]
        for at, statement in statements:
            for attribute in _ATTRIBUTE.findall(_targets(statement)):
                for name in (f"{owner}.{attribute}".lstrip(".") for owner in owners):
                    if name in read or (name in kept and is_varying and at == number):
                        where = f"{PurePath(file).name}:{at}"
                        yield name, where, f"the model assigns to self.{attribute}"


def _unused_result(
    program: ExportedProgram, node: fx.Node, kept: Mapping[str, fx.Node]
) -> Iterator[Sign]:
    lines = (line for file, _, line in _frames(node) if not is_torch_file(PurePath(file)))
    result, maker = node.meta.get("val"), base_of(node)
    if writes(node.target) or any(re.search(r"\b_", _targets(line)) for line in lines):
        return
    if re.match(r"aten\.(lstm|gru|rnn_)", str(maker.target)):
        names = [name for name in kept if kept[name] in map(base_of, maker.all_input_nodes)]
    elif isinstance(maker.meta.get("val"), Tensor):
        names = [name for name in kept if [name.rpartition(".")[0]] == _modules(node)[-1:]]
    else:
        return
    for name in names:
        is_kept = (
            "." not in name and name in program.graph_signature.buffers and not _is_strict(node)
        )
        if isinstance(result, Tensor) and fits(kept[name].meta["val"], result) and not is_kept:
            yield name, str(origin_of(node)), f"the model makes what looks like a new {name!r}"


def _frames(node: fx.Node) -> list[tuple[str, int, str]]:
    found = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [(file, int(number), line.strip()) for file, number, line in found]


def _modules(node: fx.Node) -> list[str]:
    return [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def _targets(statement: str) -> str:
    """What is left of the equals sign, if it is an assignment that could change something."""
    found = None if _CAST.match(statement) else _TARGETS.match(statement)
    return found[1] if found and found[1].count("(") == found[1].count(")") else ""


def _always_run(file: str, number: int, line: str) -> list[tuple[int, str]]:
    """The unconditional assignments in the function around a line, if its source is still here."""
    if not os.path.isfile(file) or linecache.getline(file, number).strip() != line:
        return []
    around = (
        function
        for function in _functions("".join(linecache.getlines(file)))
        if function.lineno <= number <= (function.end_lineno or 0)
    )
    body = [*around][-1:]
    return [(x.lineno, ast.unparse(x)) for f in body for x in f.body if isinstance(x, ast.Assign)]


@functools.lru_cache(8)
def _functions(source: str) -> list[ast.FunctionDef]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    except SyntaxError:
        return []


def _is_strict(node: fx.Node) -> bool:
    """Dynamo ends a stack trace with a newline, and the other tracer does not."""
    return str(node.meta.get("stack_trace")).endswith("\n")


def _read_and_never_written(program: ExportedProgram) -> dict[str, fx.Node]:
    specs, graph = program.graph_signature, program.graph
    written = {base_of(node) for node in graph.nodes if writes(node.target)}
    changed = {spec.target for spec in specs.output_specs}
    return {
        str(spec.target): node
        for spec, node in zip(specs.input_specs, graph.find_nodes(op="placeholder"), strict=True)
        if spec.kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
        if node.users and node not in written and spec.target not in changed
    }
