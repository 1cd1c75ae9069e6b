"""Finds which guards of an export come from PyTorch's operators, and say nothing of the answers.

An operator guards on its operands' strides, and on the sizes by which it picks an algorithm. An
export does not say where a guard came from, so its graph is run again on symbolic sizes.
"""

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from castiron._frontends.torch.frame import Frame
from castiron._frontends.torch.symbolic import Sizes
from castiron._ir.sizes import Size
from castiron._reference.tensors import Unsupported
from castiron._reference.torch_private import (
    ConstantSource,
    FakeTensorMode,
    enable_python_dispatcher,
    extract_tensor_metadata,
    name_of,
)

_LAYOUT_CODE = re.compile("contiguous|channels_last|memory_format|_strides|logical_to_physical")
# The Graph works out their shapes itself, and checks what they need of their operands.
_CHECKED = frozenset(
    """conv1d conv2d conv3d convolution linear matmul mm bmm addmm cdist batch_norm group_norm
    layer_norm scaled_dot_product_attention view _unsafe_view reshape flatten contiguous clone
    permute transpose cat slice""".split()
)


@dataclass(frozen=True)
class OperatorGuard:
    holds: Size
    is_harmless: bool


def operator_guards(program: ExportedProgram, sizes: Sizes) -> list[OperatorGuard]:
    """In the order in which they arise."""
    environment = ShapeEnv(duck_shape=False)
    environment.guards = guards = _Guards()
    replayed = Sizes(Frame(), {}, {})

    def fresh(size: Any) -> Any:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        source, hint = ConstantSource(f"size{len(replayed.known)}"), int(size.node.hint)
        symbol = environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
        replayed.known[symbol] = sizes.size(size)
        return environment.create_symintnode(symbol, hint=hint)

    def like(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return fresh(example) if isinstance(example, torch.SymInt) else example
        strides = [x if isinstance(x, int) else x.node.hint for x in example.stride()]
        order = sorted(range(example.ndim), key=lambda axis: -strides[axis])
        return torch.empty_permuted(list(map(fresh, example.shape)), order, dtype=example.dtype)

    # If it stops early, as at a size from data, the remaining guards are simply enforced.
    mode = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True)
    with contextlib.suppress(Exception), mode, enable_python_dispatcher(), torch.no_grad():
        inputs = [like(x.meta.get("val")) for x in program.graph.find_nodes(op="placeholder")]
        _Replay(program.graph_module, guards).run(*inputs, enable_io_processing=False)
    return list(_translated(guards, replayed))


class _Guards(list[Any]):
    """Stands in for a ShapeEnv's list, to see what code adds each guard."""

    def __init__(self) -> None:
        self.in_checked_operator = False
        self.found: list[tuple[Any, bool]] = []

    def append(self, guard: Any) -> None:
        frames = traceback.walk_stack(sys._getframe())
        callers = []
        for frame, _ in frames:
            if frame.f_code is _Replay.run_node.__code__:
                break
            callers.append(frame.f_code.co_name)
        is_harmless = self.in_checked_operator or any(map(_LAYOUT_CODE.search, callers))
        self.found.append((guard.expr, is_harmless))
        super().append(guard)


class _Replay(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, guards: _Guards) -> None:
        super().__init__(module)
        self._guards = guards

    def run_node(self, n: fx.Node) -> Any:
        is_pointwise = torch.Tag.pointwise in getattr(n.target, "tags", ())
        name = name_of(n.target)
        self._guards.in_checked_operator = is_pointwise or name in _CHECKED
        result = super().run_node(n)
        if isinstance(result, torch.Tensor):  # as the tracer does for each result
            self._guards.in_checked_operator = True
            extract_tensor_metadata(result)
        return result


def _translated(guards: _Guards, sizes: Sizes) -> Iterator[OperatorGuard]:
    for expr, is_harmless in guards.found:
        with contextlib.suppress(Unsupported):
            yield OperatorGuard(sizes.translate(expr) + 0, is_harmless)
