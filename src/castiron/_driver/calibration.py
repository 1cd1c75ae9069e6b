"""A job's calibration data: checked before the export, and read when quantising."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from castiron._driver.job import Job, Request
from castiron._format.bundle import Dim, Method, Port
from castiron._frontends.torch.dimensions import declared_specs, dynamic_axes
from castiron._frontends.torch.frame import UNBOUNDED
from castiron._frontends.torch.signature import read_signature, user_inputs
from castiron._frontends.torch.sources import Source
from castiron._frontends.torch.symbolic import limits
from castiron._quantise.calibration_data import CalibrationData
from castiron._quantise.samples import SampleReader, with_signal
from castiron._reference.model import Inputs, Model
from castiron._reference.tensors import as_pairs, dtype_of
from castiron._reference.torch_private import pytree
from castiron._support.errors import CompileError
from castiron.vision._preprocessing import Preprocessing


def samples_for(job: Job, name: str, models: Mapping[str, Model]) -> Iterable[Inputs]:
    """The calibration data of the method with this name, or else its example."""
    model = models[name]
    if job.recipe.calibration is None:
        return [with_signal(model.example)]
    data, method, signature = _data_of(job, name, list(models)), model.method(name), model.signature
    reader = SampleReader(
        method,
        model.example,
        signature.taken,
        len(signature.argument_paths),
        Preprocessing.read(job.attachments),
        job.notes,
        model.graph,
    )
    return reader.calls(data, data.samples(method, job.notes))


def check_calibration(job: Job, request: Request) -> None:
    """Against a module's example, since its export may take minutes."""
    if job.recipe.calibration is None or isinstance(request.source, Mapping):
        return
    data = _data_of(job, "forward", ["forward"])
    if reader := _from_example(request, Preprocessing.read(job.attachments)):
        _check(job, reader, data)
        job.progress("exporting")


def check_exported_calibration(job: Job, sources: Mapping[str, Source]) -> None:
    """Against the programs that the user has exported, before their graphs are read."""
    for name, source in sources.items() if job.recipe.calibration is not None else ():
        if source.is_users_export and (reader := _from_program(name, source)):
            _check(job, reader, _data_of(job, name, list(sources)))


def _check(job: Job, reader: SampleReader, data: CalibrationData) -> None:
    job.progress("checking the calibration data")
    with torch.random.fork_rng(devices=()):  # a loader that shuffles draws as if this never was
        for _ in reader.calls(data, data.preview(reader.method, [])):
            pass


def _data_of(job: Job, name: str, names: list[str]) -> CalibrationData:
    given = job.recipe.calibration
    if set(given) != set(names) if isinstance(given, dict) else len(names) > 1:
        raise CompileError(f"Calibration data must be a dict with the keys {names}.")
    data: CalibrationData = given[name] if isinstance(given, dict) else given
    if data.is_folder and Preprocessing.NAME not in job.attachments:
        raise CompileError(
            f"{data.given} is a folder of images, and this model does not know its preprocessing. "
            "Prepare them yourself, and give a DataLoader, a list of tensors or a .npz."
        )
    return data


def _from_example(request: Request, preprocessing: Preprocessing | None) -> SampleReader | None:
    """None where only the export can tell which inputs the program will have."""
    module, shapes = request.source, request.dynamic_shapes
    if not isinstance(module, nn.Module) or not isinstance(request.args, tuple | list | None):
        return None
    try:
        example = (tuple(request.args or ()), dict(request.kwargs or {}))
        example = pytree.tree_map_only(np.ndarray, torch.tensor, example)
        named = dict(zip(_positional_names(module), example[0], strict=False))
        specs, _ = declared_specs(module, example, shapes)
    except Exception:  # the export reports what is wrong with the example or the shapes
        return None
    if len(named) < len(example[0]):
        return None
    leaves = pytree.tree_leaves_with_path(named | example[1])
    declared = {
        (place, axis): found
        for place, spec in specs.items()
        for axis, found in dynamic_axes(leaves[place][1], spec)
    }
    taken = [place for place, (_, x) in enumerate(leaves) if isinstance(x, Tensor)]
    has_dynamic_number = any(spec for place, spec in specs.items() if place not in taken)
    if not taken or has_dynamic_number or any(x.max is None for x in declared.values()):
        return None

    def dim(place: int, axis: int, size: int) -> Dim:
        found = declared.get((place, axis))
        return Dim(size, size) if found is None else Dim(found.min or 0, found.max)

    def port(place: int, path: Any, x: Tensor) -> Port:
        name = ".".join(str(astuple(key)[0]) for key in path)
        return Port(
            name, dtype_of(x.dtype), tuple(dim(place, *size) for size in enumerate(x.shape))
        )

    tensors = [as_pairs(leaves[place][1]) for place in taken]
    ports = (port(place, leaves[place][0], x) for place, x in zip(taken, tensors, strict=True))
    method = Method("forward", tuple(ports), (), (), {})
    return SampleReader(method, tensors, taken, len(leaves), preprocessing, [])


def _from_program(name: str, source: Source) -> SampleReader | None:
    """None if it takes a number that varies."""
    signature, traced = read_signature(source.program, None), user_inputs(source.program)
    inputs = [traced[place] for place in signature.taken]
    if not inputs or not all(isinstance(x, Tensor) for x in inputs):
        return None

    def dim(size: Any) -> Dim:
        if isinstance(size, int):
            return Dim(size, size)
        stated = source.program.range_constraints.get(size.node.expr)
        lowest, highest = (0, UNBOUNDED) if stated is None else limits(stated)
        return Dim(lowest if lowest > 2 else 0, highest)  # the tracer assumes at least 2

    leaves = pytree.tree_leaves(source.example)
    tensors = [as_pairs(leaves[place]) for place in signature.taken]
    ports = tuple(
        Port(port_name, dtype_of(x.dtype), tuple(map(dim, (*fake.shape, *x.shape[fake.ndim :]))))
        for port_name, fake, x in zip(signature.input_names, inputs, tensors, strict=True)
    )
    method = Method(name, ports, (), (), {})
    return SampleReader(method, tensors, signature.taken, len(traced), None, [])


def _positional_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
