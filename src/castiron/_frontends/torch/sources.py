"""Turns what `compile` is given into an exported program, and leaves the original as it was."""

import contextlib
import copy
import dataclasses
import enum
import functools
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from castiron._frontends.torch.advice import fails_in_eager
from castiron._frontends.torch.assignments import refuse_wrong_assignments
from castiron._frontends.torch.detection import with_scales
from castiron._frontends.torch.dimensions import Declared
from castiron._frontends.torch.examples import fitted, refuse_merged_inputs
from castiron._frontends.torch.exporting import export
from castiron._frontends.torch.files import load
from castiron._frontends.torch.generators import (
    Trial,
    refusing_python_draws,
    with_seeded_draws_fixed,
)
from castiron._frontends.torch.places import Place
from castiron._frontends.torch.records import is_record
from castiron._frontends.torch.side_effects.argument_edits import Edit
from castiron._frontends.torch.side_effects.export import Footprint, export_with_side_effects
from castiron._frontends.torch.side_effects.isolation import isolate, isolation_of
from castiron._frontends.torch.signature import user_inputs
from castiron._frontends.torch.strided_writes import written_through_copies
from castiron._frontends.torch.torchscript import as_traceable
from castiron._reference.torch_private import is_fake, pytree
from castiron._support.dtypes import DType
from castiron._support.errors import CompileError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_UNCOPYABLE = (TypeError, NotImplementedError)


@dataclass(frozen=True)
class Source:
    program: ExportedProgram
    example: Arguments
    eager: Callable[[], nn.Module]  # the model that gives the right answers; copy it to run it
    declared: Declared = field(default_factory=dict)
    edits: Sequence[Edit] = ()  # to its arguments' dicts and lists
    is_users_export: bool = False
    footprint: Footprint = field(default_factory=Footprint)
    wants_all_guards: bool = False  # the caller tries each, so no replay need find the harmless


def open_source(
    source: Any,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any = None,
    kept: frozenset[str] = frozenset(),
) -> Source:
    """`kept` has the paths in a module that must be state, since calls of other sizes need them."""
    example = _arguments(args, kwargs)
    if isinstance(source, str | os.PathLike):
        source = load(Path(source))
    _refuse_other_devices(source)
    if isinstance(source, ExportedProgram):
        if dynamic_shapes is not None:
            raise CompileError(
                "The program is already exported, which fixed its dynamic dimensions. Give "
                "dynamic_shapes to torch.export.export, or give the module to castiron.compile."
            )
        example = example or source.example_inputs or _made_up_arguments(source)
        refuse_merged_inputs(source)
        refuse_wrong_assignments(source)
        # The graph has the guards that matter. One on strides would keep a size from the check.
        eager = functools.cache(functools.partial(source.module, check_guards=False))
        return Source(source, fitted(example, source), eager, is_users_export=True)
    if not isinstance(source, nn.Module):
        raise CompileError(
            f"Cannot compile a {type(source).__name__}: give an nn.Module with example inputs, "
            "an ExportedProgram, a dict of those, or the path of a .pt2 or TorchScript file."
        )
    if isinstance(source, torch.fx.GraphModule) and hasattr(source, "range_constraints"):
        raise CompileError("This is an exported program's module. Give the ExportedProgram itself.")
    if getattr(source, "training", False):  # freezing TorchScript removes the flag
        raise CompileError("The model is in training mode. Call model.eval() before compiling it.")
    is_script = isinstance(source, torch.jit.ScriptModule)
    if example is None:
        raise CompileError(
            "TorchScript keeps no example inputs. Give them, as in castiron.compile(model, (x,)), "
            "or with --example on the command line."
            if is_script
            else "A module needs example inputs, as in castiron.compile(model, (x,))."
        )
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        # These know tensors by identity, which a copy does not keep.
        resolve: Callable[..., Any] = dynamic_shapes.dynamic_shapes
        dynamic_shapes = resolve(source, tuple(args or ()), kwargs)
    if is_script:
        module = as_traceable(copy_module(source), *copy_arguments(example))
        program, declared = export(module, copy_arguments(example), dynamic_shapes)
        return Source(program, example, lambda: source, declared)
    source = with_scales(source, copy_module, lambda: copy_arguments(example))
    return _from_module(source, example, dynamic_shapes, kept)


def _refuse_other_devices(source: Any) -> None:
    """The graph is read, and checked, on the CPU."""
    has_tensors = isinstance(source, nn.Module | ExportedProgram)
    for name, x in (*source.named_parameters(), *source.named_buffers()) if has_tensors else ():
        if x.device.type not in ("cpu", "meta"):
            raise CompileError(
                f"The model's {name!r} is on {x.device}. Compile model.cpu(), whatever the target."
            )


def _from_module(
    module: nn.Module, example: Arguments, dynamic_shapes: Any, kept: frozenset[str]
) -> Source:
    copy = functools.partial(_returning_dicts, module)
    trial = Trial(lambda: copy(False), lambda: copy_arguments(example))
    with _blaming_the_example(trial), refusing_python_draws(trial):
        found = export_with_side_effects(copy, trial.example, dynamic_shapes, kept)
    found.program = with_seeded_draws_fixed(found.program, trial)
    leaves, nesting = pytree.tree_flatten(example)
    if strided := [
        x for x in written_through_copies(found.program) if not leaves[x].is_contiguous()
    ]:
        dense = [x.contiguous() if place in strided else x for place, x in enumerate(leaves)]
        return _from_module(module, pytree.tree_unflatten(dense, nesting), dynamic_shapes, kept)

    def eager() -> nn.Module:
        model = copy(True)
        isolation_of(model).writes_parameters = found.writes_parameters
        return model

    return Source(
        found.program, example, eager, found.declared, found.edits, footprint=found.footprint
    )


@contextlib.contextmanager
def _blaming_the_example(trial: Trial) -> Iterator[None]:
    """An error of PyTorch's may be no fault of the tracer's."""
    try:
        yield
    except CompileError as failure:
        if failure.__cause__:
            model = trial.model()
            try:
                trial.call(model, torch.random.fork_rng(devices=[]))
            except Exception as error:
                raise fails_in_eager(error, Place.of_error(error, model)) from error
        raise


def copy_module(module: nn.Module, share_parameters: bool = True) -> nn.Module:
    """A copy to export or run, since both can change a model. Weights are too large to copy."""

    def weight(parameter: nn.Parameter) -> nn.Parameter:
        is_lazy = isinstance(parameter, nn.UninitializedParameter)
        if is_lazy or not share_parameters or isolation_of(module).writes_parameters:
            return copy.deepcopy(parameter)
        if type(parameter) is not nn.Parameter:
            return parameter
        twin = nn.Parameter(parameter.data, parameter.requires_grad)  # `.data` may be assigned
        vars(twin).update(vars(parameter))
        return twin

    with _CopyWithoutHistory(), isolation_of(module).entered():
        weights: dict[int, Any] = {id(p): weight(p) for p in module.parameters()}
        try:
            copied = copy.deepcopy(module, memo := dict(weights))
        except _UNCOPYABLE:
            shared = _uncopyable_attributes(module)
            copied = copy.deepcopy(module, memo := weights | shared)
            memo = {key: made for key, made in memo.items() if key not in shared}
        if not isinstance(module, torch.jit.ScriptModule):
            isolate(copied, module, memo, weight)
    return copied


def copy_arguments(arguments: Arguments) -> Arguments:
    copied: Arguments = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)
    return copied


@contextlib.contextmanager
def quiet_torch() -> Iterator[None]:
    """PyTorch warns and logs about its tracer's internals, which are nothing to our user."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


class _CopyWithoutHistory(TorchFunctionMode):
    """PyTorch refuses to deep-copy a cached tensor that remembers how it was computed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and is_fake(args[0]):  # an earlier export left it
            return args[0]
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _uncopyable_attributes(module: nn.Module) -> dict[int, Any]:
    """Locks, open files and the like."""
    modules = {id(part): part for part in module.modules()}
    opaque = modules | {id(parameter): parameter for parameter in module.parameters()}
    found = {}
    for value in (value for part in modules.values() for value in vars(part).values()):
        try:
            copy.deepcopy(value, opaque)
        except _UNCOPYABLE:
            found[id(value)] = value
    return found


def _arguments(args: Any, kwargs: Mapping[str, Any] | None) -> Arguments | None:
    if args is None and kwargs is None:
        return None
    if not isinstance(args, tuple | list | None):
        raise CompileError("Give the example inputs as a tuple: castiron.compile(model, (x,)).")
    given = (tuple(args or ()), dict(kwargs or {}))
    return copy_arguments(pytree.tree_map(_plain_leaf, given))


def _plain_leaf(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
        return leaf.cpu()
    if isinstance(leaf, np.generic):
        return leaf.item()
    if isinstance(leaf, enum.IntEnum | enum.StrEnum):
        return leaf.value
    if not isinstance(leaf, np.ndarray):
        return leaf
    if leaf.dtype.name not in DType.__members__:
        raise CompileError(f"An example is an array of {leaf.dtype}. Give numbers or booleans.")
    return torch.from_numpy(leaf.astype(leaf.dtype.name, order="C"))


def _returning_dicts(module: nn.Module, share_parameters: bool) -> nn.Module:
    """A copy whose plain dataclasses come back as dicts, which torch.export can follow."""

    def as_dict(leaf: Any) -> Any:
        if not is_record(leaf):
            return leaf
        return pytree.tree_map(
            as_dict, {f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf)}
        )

    def convert(_: nn.Module, __: Any, result: Any) -> Any:
        has_any = any(map(dataclasses.is_dataclass, pytree.tree_leaves(result)))
        return pytree.tree_map(as_dict, result) if has_any else None

    module = copy_module(module, share_parameters)
    module.register_forward_hook(convert)
    return module


def _made_up_arguments(program: ExportedProgram) -> Arguments:
    """Some of PyTorch's passes drop a program's example inputs. Zero is always a valid index."""
    generator = torch.Generator().manual_seed(0)

    def like(example: torch.Tensor) -> torch.Tensor:
        shape = [size if isinstance(size, int) else size.node.hint for size in example.shape]
        if example.is_floating_point():
            return torch.randn(shape, generator=generator).to(example.dtype)
        return torch.zeros(shape, dtype=example.dtype)

    leaves = pytree.tree_map_only(torch.Tensor, like, user_inputs(program))
    arguments: Arguments = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    return arguments
