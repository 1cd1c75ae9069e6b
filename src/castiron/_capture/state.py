"""Finds the tensors that a model writes to. They keep their contents from call to call."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from castiron._capture.tensors import Unsupported, to_constant
from castiron._errors import CompileError
from castiron._graph.graph import State, Value

STATE_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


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


def with_constants_as_buffers(program: ExportedProgram) -> ExportedProgram:
    """A model may write to a tensor that it never registered. PyTorch tracks only buffers."""
    modules = (m for m in program.graph_module.modules() if isinstance(m, fx.GraphModule))
    targets = (node.target for module in modules for node in module.graph.nodes)
    if not any(isinstance(op, OpOverload) and op._schema.is_mutable for op in targets):
        return program
    specs = [
        replace(spec, kind=InputKind.BUFFER, persistent=False)
        if spec.kind == InputKind.CONSTANT_TENSOR
        else spec
        for spec in program.graph_signature.input_specs
    ]
    program = copy.copy(program)
    program._graph_signature = replace(program.graph_signature, input_specs=specs)
    return program


class States:
    """What any of the methods writes to.

    Two methods mean the same tensor if it is the same memory or, as after a copy of the model or a
    trip through a file, if it has the same name and contents.
    """

    def __init__(self, programs: Iterable[ExportedProgram]) -> None:
        self.all: list[State] = []
        self._known: list[tuple[str, Value, State]] = []
        for program in programs:
            for spec in program.graph_signature.output_specs:
                if spec.kind in STATE_WRITES:
                    self._add(str(spec.target), stored(program, spec.target))

    def find(self, name: str, tensor: Value) -> State | None:
        data = _data(tensor)
        for known_name, known, state in self._known:
            if data.size and np.shares_memory(data, _data(known)):
                if _data(known).__array_interface__ != data.__array_interface__:
                    raise CompileError(
                        f"The model writes to {known_name!r}, which is partly the same memory as "
                        f"{name!r}. Keep one of them, and take views of it in forward()."
                    )
                return state
        for known_name, known, state in self._known:
            if known_name == name and known.type == tensor.type:
                if _data(known).tobytes() != data.tobytes():
                    raise CompileError(
                        f"The methods start from different contents of {name!r}. Export them all "
                        "from one model, and do not run it in between."
                    )
                return state
        return None

    def _add(self, name: str, tensor: torch.Tensor) -> None:
        try:
            contents = to_constant(tensor)
        except Unsupported as reason:
            raise CompileError(f"Cannot keep {name!r} as state: {reason}.") from None
        if (state := self.find(name, contents)) is None:
            self.all.append(state := State(Value(contents.type, name=name), _data(contents)))
        self._known.append((name, contents, state))


def _data(value: Value) -> np.ndarray:
    assert value.data is not None
    return value.data
