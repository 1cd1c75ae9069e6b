"""Finds the tensors that a model writes to. They keep their contents from call to call."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from castiron._ir.graph import State, Value
from castiron._reference.tensors import Unsupported, to_array, to_constant
from castiron._reference.torch_private import OpOverload, is_fake, schema_of, with_signature
from castiron._support.errors import CompileError

STATE_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_SAMPLES = 251


def stored(program: ExportedProgram, name: Any) -> torch.Tensor:
    tensor = program.constants.get(name, program.state_dict.get(name))
    if not isinstance(tensor, torch.Tensor):
        raise CompileError(f"The model reads {name!r}, which is not a tensor in the program.")
    if tensor.is_meta or is_fake(tensor):
        raise CompileError(
            f"The constant {name!r} has no data: it is a {'meta' if tensor.is_meta else 'fake'} "
            "tensor. Load the weights first; if an earlier export left it behind, build the model "
            "again."
        )
    return tensor


def with_writes_trackable(program: ExportedProgram) -> ExportedProgram:
    """PyTorch tracks writes only to buffers, and only to those that share memory with no other.

    A model may write to a tensor that it never registered, or reach a buffer by another way, as
    the caches of transformers do. The export then has a nameless constant, and an unused buffer.
    """
    modules = (m for m in program.graph_module.modules() if isinstance(m, fx.GraphModule))
    targets = (node.target for module in modules for node in module.graph.nodes)
    if not any(isinstance(op, OpOverload) and schema_of(op).is_mutable for op in targets):
        return program
    specs = [
        replace(spec, kind=InputKind.BUFFER, persistent=False)
        if spec.kind == InputKind.CONSTANT_TENSOR
        else spec
        for spec in program.graph_signature.input_specs
    ]
    program = with_signature(program, replace(program.graph_signature, input_specs=specs))
    used, unused = _buffers(program, is_used=True), _buffers(program, is_used=False)
    for spare, tensor in unused.items():
        for place in (place for place in used if used[place].is_set_to(tensor)):
            if is_nameless(specs[place].target):
                named, nameless = specs[spare], specs[place]
                specs[place] = replace(named, arg=nameless.arg)
                specs[spare] = replace(nameless, arg=named.arg)
        if any(_overlap(tensor, other) for other in used.values()):
            name = str(specs[spare].target)
            table = program.constants if name in program.constants else program.state_dict
            table[name] = torch.empty_like(tensor)
    return program


def refuse_shared_memory(program: ExportedProgram) -> None:
    specs = program.graph_signature.input_specs
    for (a, first), (b, second) in itertools.combinations(_buffers(program, True).items(), 2):
        if _overlap(first, second):
            raise _shared_memory(specs[a].target, specs[b].target)


def _buffers(program: ExportedProgram, is_used: bool) -> dict[int, torch.Tensor]:
    """By their places among the placeholders."""
    nodes, tensors = (
        program.graph.find_nodes(op="placeholder"),
        program.state_dict | program.constants,
    )
    return {
        place: tensor
        for place, spec in enumerate(program.graph_signature.input_specs)
        if spec.kind == InputKind.BUFFER and bool(nodes[place].users) == is_used
        if type(tensor := tensors.get(str(spec.target))) is torch.Tensor and tensor.is_cpu
        if tensor.layout == torch.strided
    }


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """As PyTorch sees it: whether they have one storage."""
    address = first.untyped_storage().data_ptr()
    return bool(address) and address == second.untyped_storage().data_ptr()


def is_nameless(name: str | None) -> bool:
    return "lifted_tensor" in str(name)


def _shared_memory(name: str | None, other: str | None) -> CompileError:
    return CompileError(
        f"The model writes to a tensor, and {name!r} is in the same memory as {other!r}. Keep one "
        "buffer, and take views of it in forward()."
    )


@dataclass(frozen=True)
class _Written:
    program: ExportedProgram
    name: str
    contents: Value
    state: State


class States:
    """What any of the methods writes to.

    Two methods mean the same tensor if it is the same memory or, as after a copy of the model or a
    trip through a file, if it has the same name and contents in modules with the same weights.
    """

    def __init__(self, programs: Iterable[ExportedProgram], written: Collection[str] = ()) -> None:
        """`written` names more tensors, which the model writes to at other sizes."""
        self.all: list[State] = []
        self._known: list[_Written] = []
        for program in programs:
            for spec in program.graph_signature.output_specs:
                if spec.kind in STATE_WRITES:
                    self._add(program, str(spec.target))
            for name in sorted(written):
                if name in program.state_dict or name in program.constants:
                    self._add(program, name)

    def find(self, program: ExportedProgram, name: str, tensor: Value) -> State | None:
        data = _data(tensor)
        for known in self._known:
            if data.size and np.shares_memory(data, _data(known.contents)):
                if _data(known.contents).__array_interface__ != data.__array_interface__:
                    raise _shared_memory(name, known.name)
                return known.state
        for known in self._known:
            if _is_copy(program, name, tensor, known):
                return known.state
        return None

    def _add(self, program: ExportedProgram, name: str) -> None:
        try:
            contents = to_constant(stored(program, name))
        except Unsupported as reason:
            raise CompileError(f"Cannot keep {name!r} as state: {reason}.") from None
        if (state := self.find(program, name, contents)) is None:
            earlier = (known.name for known in self._known if known.program is not program)
            if is_nameless(name) and any(map(is_nameless, earlier)):
                raise CompileError(
                    "Two methods write to tensors that have no name, and may or may not be the "
                    "same. Register them with register_buffer."
                )
            self.all.append(state := State(Value(contents.type, name=name), _data(contents)))
        self._known.append(_Written(program, name, contents, state))


def _is_copy(program: ExportedProgram, name: str, tensor: Value, known: _Written) -> bool:
    """Refuses where the names say one thing and the weights another."""
    if known.contents.type != tensor.type or is_nameless(name):
        return False
    if name == known.name:
        owner = name[: name.rfind(".") + 1]
        if program is not known.program and _weights(program, owner) != _weights(
            known.program, owner
        ):
            raise CompileError(
                f"Two methods have state named {name!r}, in modules with different weights. To "
                "keep it apart, rename one. To share it, export both from one model."
            )
        if _data(known.contents).tobytes() != _data(tensor).tobytes():
            raise CompileError(
                f"The methods start from different contents of {name!r}. Export them all from one "
                "model, and do not run it in between."
            )
        return True
    own_names = program.state_dict.keys() | program.constants.keys()
    if known.name not in own_names and _last_part(name) == _last_part(known.name):
        ours, theirs = (set(_weights(each, "").values()) for each in (program, known.program))
        if ours and theirs and (ours <= theirs or theirs <= ours):
            raise CompileError(
                f"Two methods come from copies of one model, and have state named {known.name!r} "
                f"and {name!r}. To share it, give it one name: wrap the model alike for both."
            )
    return False


def _weights(program: ExportedProgram, prefix: str) -> dict[str, tuple[Any, ...]]:
    """Enough of each parameter whose name starts so to tell two models apart."""
    names = (name for name in program.graph_signature.parameters if name.startswith(prefix))
    arrays = {name: to_array(stored(program, name)) for name in names}
    return {
        name: (array.shape, array.flat[:: array.size // _SAMPLES + 1].tobytes())
        for name, array in arrays.items()
    }


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _data(value: Value) -> np.ndarray:
    assert value.data is not None
    return value.data
