"""`self.buffer = tensor` in a model's forward(), which torch.export gets only partly right.

It forgets an assignment in a submodule. One in the top module becomes a copy into the buffer, which
broadcasts and casts, and which changes what was taken from the buffer before.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from castiron._frontends.torch.aliases import base_of
from castiron._reference.tensors import apart_from, describe, fits
from castiron._reference.torch_private import buffers_of, ignoring_assignments
from castiron._support.errors import CompileError


@contextlib.contextmanager
def assignments_as_writes(module: nn.Module) -> Iterator[dict[str, CompileError]]:
    """While `module` is exported, each call ends by copying what it assigned into the old buffers.

    Gives the refusal for each buffer that cannot take its new contents.
    """
    parts = {f"{path}." if path else "": part for path, part in module.named_modules()}
    before: dict[tuple[str, str], Tensor | None] = {}
    misfits: dict[str, CompileError] = {}

    def note(*_: Any) -> None:
        for path, part in parts.items():
            before.update({(path, name): old for name, old in buffers_of(part).items()})

    def write_back(_: nn.Module, __: Any, result: Any) -> Any:
        writes = []
        for (path, name), old in before.items():
            new = buffers_of(parts[path]).get(name)
            buffers_of(parts[path])[name] = old
            if new is old:
                continue
            if old is not None and new is not None and fits(old, new):
                writes.append((old, new.clone()))
            else:
                misfits[path + name] = _misfit(path + name, old, new)
        result = apart_from([old for old, _ in writes], result)
        for old, new in writes:
            old.copy_(new)
        return result

    with (
        module.register_forward_pre_hook(note, prepend=True),
        module.register_forward_hook(write_back),
        ignoring_assignments(),
    ):
        yield misfits


def refuse_misfits(program: ExportedProgram, misfits: dict[str, CompileError]) -> None:
    """A buffer whose old contents are never read is only a cache, and may become anything."""
    names = program.graph_signature.inputs_to_buffers
    for node in program.graph.find_nodes(op="placeholder"):
        if node.users and names.get(node.name) in misfits:
            raise misfits[names[node.name]]


def refuse_wrong_assignments(program: ExportedProgram) -> None:
    """For a program that the user exported. Only their names tell such copies from the model's."""
    copies: list[Any] = [
        node
        for node in program.graph.find_nodes(
            op="call_function", target=torch.ops.aten.copy_.default
        )
        if node.name.startswith("copy__default")
    ]
    for place, copy in enumerate(copies):
        old, new = copy.args
        name = program.graph_signature.inputs_to_buffers.get(old.name, old.name)
        if not fits(old.meta["val"], new.meta["val"]):
            raise _misfit(name, old.meta["val"], new.meta["val"])
        later = [*program.graph.output_node().all_input_nodes, *(c.args[1] for c in copies[place:])]
        if base_of(new) is not old and old in map(base_of, later):
            raise CompileError(
                f"The model assigns to {name!r} and keeps the tensor that was there, which "
                "torch.export overwrites. Keep a clone() of it, or give the module to "
                "castiron.compile."
            )


def _misfit(name: str, old: Tensor | None, new: Tensor | None) -> CompileError:
    return CompileError(
        f"The buffer {name!r} is {describe(old)}, and the model assigns it {describe(new)}. State "
        "keeps its shape and dtype: make the buffer as large as it will get, and write into it."
    )
