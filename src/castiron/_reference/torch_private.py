"""Every private API of PyTorch that castiron uses, and what differs between its releases.

A release may change any of these. `scripts/test-torch` runs the tests on another release.
"""

import contextlib
import copy
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._export import utils as export_utils
from torch._higher_order_ops import effects
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode, is_fake
from torch.autograd import forward_ad
from torch.export import ExportedProgram, dynamic_shapes
from torch.export.dynamic_shapes import _IntWrapper as IntWrapper
from torch.export.dynamic_shapes import _tree_map_with_path as map_with_shapes
from torch.export.exported_program import _get_shape_env as shape_env_of
from torch.export.graph_signature import ExportGraphSignature
from torch.fx.experimental import _config, symbolic_shapes
from torch.fx.passes.shape_prop import _extract_tensor_metadata as extract_tensor_metadata
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_wrapper_subclass
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from castiron._support.distribution import release

RELEASE = release(torch.__version__)[:2]
MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # where a module keeps those

assert_async = torch._assert_async


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """Dynamo skips what it meets under a mode. Before 2.14 it then skips that code for good, which
    breaks the user's own `torch.cond`, so it is kept away.
    """

    def __enter__(self) -> Any:
        if RELEASE < (2, 14):
            vars(self).setdefault("stances", []).append(torch.compiler.set_stance("force_eager"))
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        if RELEASE < (2, 14):
            vars(self)["stances"].pop().__exit__(*error)


def _mend_bincount() -> None:
    """Before 2.13, the tracer gives its result the dtype of its input."""
    operator, table = torch.ops.aten.bincount.default, fake_impls.op_implementations_dict
    trace = table[operator]

    def traced(mode: Any, func: Any, x: Tensor, weights: Any = None, minlength: Any = 0) -> Any:
        dtype = torch.int64 if weights is None else weights.dtype
        dtype = dtype if weights is None or dtype == torch.float32 else torch.float64
        return x.new_empty(trace(mode, func, x, weights, minlength).shape, dtype=dtype)

    table[operator] = traced


if RELEASE < (2, 13):
    _mend_bincount()
    # Or decomposing drops the check for a singular matrix.
    effects._register_effectful_op("aten::_linalg_check_errors", effects.EffectType.ORDERED)


def name_of(target: Any) -> str:
    """An operator's name, as `add`. It is empty for any other callable."""
    return getattr(target, "_opname", "")


def overload_of(operator: Any) -> str:
    return str(operator._overloadname)


def schema_of(target: Any) -> Any:
    """None for a callable that is no operator."""
    return getattr(target, "_schema", None)


def traced_expr(size: Any) -> Any:
    """A symbolic number as it was first written, before guards replaced any of its symbols."""
    return size.node._expr


def hint_of(size: Any, fallback: int) -> int:
    """Its value in the example, with no guard. `fallback` stands for each size from data."""
    name = "optimization_hint" if RELEASE >= (2, 12) else "size_hint"
    return int(getattr(symbolic_shapes, name)(size, fallback))


def version_of(tensor: Tensor) -> int:
    """It rises with each write in place, but an inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def plain_tensors(tensor: Any) -> list[Tensor]:
    """Those that a wrapper subclass, such as torchao's, is made of. Any other is its own."""
    if not is_wrapper_subclass(tensor):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [x for part in parts if isinstance(part, Tensor) for x in plain_tensors(part)]


def is_static_input(placeholder: fx.Node) -> bool:
    """Whether Dynamo takes it for a module's own tensor, or the user has marked it as one."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_transforming() -> bool:
    """Whether tensors may carry more than their values: under torch.func, or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table, so that a change to it runs no hook."""
    return module._buffers


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def guard_sources(program: ExportedProgram) -> list[str]:
    return program._guards_code


def with_graph(program: ExportedProgram, graph: fx.Graph) -> ExportedProgram:
    """Unlike the constructor, it does not verify the graph, which is slow."""
    changed = copy.copy(program)
    changed._graph_module = fx.GraphModule(program.graph_module, graph)
    return changed


def with_signature(program: ExportedProgram, signature: ExportGraphSignature) -> ExportedProgram:
    """The copy has its own tables of weights and constants."""
    changed = copy.copy(program)
    changed._graph_signature = signature
    changed._constants, changed._state_dict = dict(program.constants), dict(program.state_dict)
    return changed


def named_arguments(
    module: nn.Module, args: Any, kwargs: Any, shapes: Any
) -> tuple[dict[str, Any], Any]:
    """The arguments by name, and `dynamic_shapes` nested to match."""
    if RELEASE < (2, 14):
        return dynamic_shapes._combine_args(module, args, kwargs), shapes
    return dynamic_shapes._combine_args_for_tracing(module, args, kwargs, shapes)


def size_oblivious() -> contextlib.AbstractContextManager[Any]:
    """In a trace, slices then clamp, and strides and a size of 1 get no special treatment."""
    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined, no-any-return]


def ignoring_assignments() -> contextlib.AbstractContextManager[Any]:
    """torch.export then does nothing about `self.buffer = tensor`."""
    return mock.patch("torch.export._trace.register_buffer_assignment_hook")


def keeping_effects() -> contextlib.AbstractContextManager[Any]:
    """Decomposing then keeps a check whose result nothing reads, also inside a branch or a loop."""
    kept = {*fx.node._side_effectful_functions, torch.ops.higher_order.with_effects}
    return mock.patch.object(fx.node, "_side_effectful_functions", kept)


def listing_operators_once() -> contextlib.AbstractContextManager[Any]:
    """Decomposing lists all of PyTorch's operators for each namespace, twice. That takes longer
    than a small model does."""
    once = functools.cache(export_utils._materialize_cpp_cia_ops)
    return mock.patch.object(export_utils, "_materialize_cpp_cia_ops", once)


def watching_specialisations(note: Callable[[], None]) -> contextlib.AbstractContextManager[Any]:
    """Calls `note` each time that the tracer has replaced a symbol by a number."""
    replace = symbolic_shapes.ShapeEnv._set_replacement

    def replacing(environment: Any, symbol: Any, new: Any, reason: str) -> None:
        is_known = environment.replacements.get(symbol) == new
        replace(environment, symbol, new, reason)
        if new.is_number and not is_known:
            note()

    return mock.patch.object(symbolic_shapes.ShapeEnv, "_set_replacement", replacing)


def trusting_causal_hints() -> contextlib.AbstractContextManager[Any]:
    """nn.Transformer reads a mask to see whether it may skip it. Applying it is always right."""
    return mock.patch(
        "torch.nn.modules.transformer._detect_is_causal_mask",
        lambda mask, is_causal=None, size=None: is_causal is True,
    )


@contextlib.contextmanager
def temporary_pytree_node(
    kind: type, flatten_with_keys: Callable[[Any], Any], unflatten: Callable[..., Any]
) -> Iterator[None]:
    def flatten(node: Any) -> tuple[list[Any], Any]:
        children, context = flatten_with_keys(node)
        return [child for _, child in children], context

    name = f"{kind.__qualname__}@{id(kind)}"
    pytree._private_register_pytree_node(
        kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )
    try:
        yield
    finally:
        pytree._deregister_pytree_node(kind)


@contextlib.contextmanager
def loading_on_the_cpu() -> Iterator[None]:
    """torch.export.load has no `map_location`."""

    def device(saved: Any) -> torch.device:
        return torch.device("meta" if saved.type == "meta" else "cpu")

    with (
        mock.patch("torch._export.serde.serialize.deserialize_device", device),
        mock.patch("torch.export.pt2_archive._package.deserialize_device", device),
        mock.patch("torch.serialization.default_restore_location", lambda storage, _: storage),
    ):
        yield


def register_quantised_operators() -> None:
    """Those of the namespace `quantized_decomposed`."""
    importlib.import_module("torch.ao.quantization.fx._decomposed")


def torchscript_to_fx(script: Any, args: tuple[Any, ...]) -> fx.GraphModule:
    """`TS2EPConverter.convert` would go on to export with every dimension dynamic and unbounded."""
    from torch._export import converter  # it is slow to import

    found = converter.TS2EPConverter(script, args)
    lifted, paths = converter.get_block_to_lifted_attrs(found.ts_graph)
    return converter.TS2FXGraphConverter(
        found.ts_graph,
        found.name_to_param,
        found.name_to_buffer,
        lifted,
        found.name_to_non_tensor_attributes,
        found.name_to_constant,
        paths,
    ).convert()


def asserting_distributions() -> contextlib.AbstractContextManager[Any]:
    """torch.distributions then checks its arguments by an assertion, which can be traced."""

    def assume(valid: Tensor) -> bool:
        assert_async(valid.all(), "a distribution got a parameter or a value outside its range")
        return True

    return mock.patch.object(torch, "_is_all_true", assume)


@contextlib.contextmanager
def symbolic_fft_norms() -> Iterator[None]:
    """PyTorch's FFTs take `math.sqrt` of the length for norm="ortho", which fixes a dynamic one."""
    symbolic = SimpleNamespace(**vars(math) | {"sqrt": torch.sym_sqrt})
    with mock.patch("torch._refs.fft.math", symbolic):
        yield
