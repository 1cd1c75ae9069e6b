"""Runs a copy of the model in PyTorch, for some calls in a row."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from castiron._frontends.torch.capture import Captured
from castiron._frontends.torch.sources import Arguments, copy_arguments, copy_module
from castiron._ir.graph import Graph
from castiron._verify.comparable import comparable

Answer = list[np.ndarray]  # of one call: the outputs, then the inputs that it changes
Runner = Callable[[nn.Module, Arguments], tuple[Any, Arguments]]


def _run_eagerly(model: nn.Module, arguments: Arguments) -> tuple[Any, Arguments]:
    with torch.no_grad():
        return model(*arguments[0], **arguments[1]), arguments


def answers_of(
    model: nn.Module, captured: Captured, calls: Iterable[Arguments], run: Runner = _run_eagerly
) -> Iterator[Answer]:
    model = copy_module(model, not _writes_parameters(model, captured.graph))
    for arguments in calls:
        result, after = run(model, copy_arguments(arguments))
        leaves, inputs = pytree.tree_leaves(result), captured.tensors(after)
        kept = [
            *(leaves[i] for i in captured.signature.kept),
            *(inputs[i] for i in written_inputs(captured.graph)),
        ]
        # A result may be a view of state, which the next call changes.
        yield [comparable(x).copy() if torch.is_tensor(x) else np.array(x) for x in kept]


def written_inputs(graph: Graph) -> list[int]:
    targets = {write.target for write in graph.writes}
    return [i for i, value in enumerate(graph.inputs) if value in targets]


def _writes_parameters(model: nn.Module, graph: Graph) -> bool:
    known = {x for state in graph.state for x in (state.value.name, state.initial.ctypes.data)}
    parameters = model.named_parameters(remove_duplicate=False)
    return any(name in known or tensor.data_ptr() in known for name, tensor in parameters)
