"""Tells a near tie from a fault, where floats decide what the rest of a model gets.

Two scores that differ only by rounding can swap two boxes after NMS, and then no answer compares.
So the floats that decide are compared first, and the reference goes on from the program's own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from castiron._ir.graph import Value
from castiron._ir.sampling import ResizedPeak
from castiron._reference.answers import TOLERANCE, error
from castiron._reference.interpreter import interpret
from castiron._reference.model import Model
from castiron._reference.sampling import resized_maps
from castiron._reference.tensors import comparable, to_tensor
from castiron._runtime.program import Program, run_ports
from castiron._support.errors import Error
from castiron._verify.factorisations import are_equivalent, spectra
from castiron._verify.ties import deciders

Rebuild = Callable[[Model], Program]

_RESIZING_ERROR = 1e-5


def with_own_decisions(
    model: Model, rebuild: Rebuild, inputs: Sequence[torch.Tensor], results: Sequence[Value]
) -> list[np.ndarray] | None:
    """The graph's `results`, if it decides from the compiled floats wherever those are right."""
    graph, signature = model.graph, model.signature
    vectors = spectra(graph)  # at equal values, rounding decides those too
    if not (exposed := [*deciders(graph), *vectors]):
        return None
    peaks = {x.outputs[0]: x for x in graph.nodes if isinstance(x.op, ResizedPeak)}
    exposed += peaks
    names = (*signature.output_names, *("decider" for _ in exposed))
    exposing = replace(
        model,
        graph=replace(graph, outputs=(*graph.outputs, *exposed)),
        signature=replace(signature, output_names=names),
    )
    try:
        found = run_ports(rebuild(exposing), [x.clone() for x in inputs])
    except Error:
        return None
    ours = dict(zip(exposed, found[len(graph.outputs) :], strict=True))

    operands = dict.fromkeys(x for node in peaks.values() for x in node.inputs)
    seen = {x: to_tensor(x.data, x.dtype) for x in operands if x.data is not None}
    seen.update(zip(graph.inputs, inputs, strict=True))

    def if_close(value: Value, tensor: torch.Tensor) -> torch.Tensor:
        if value in peaks:
            is_close = _are_peaks(ours[value], tensor, *(seen[x] for x in peaks[value].inputs))
        elif value in vectors:
            is_close = are_equivalent(vectors[value], to_tensor(ours[value], value.dtype), tensor)
        else:
            is_close = value in ours and error(ours[value], tensor.numpy(force=True)) <= TOLERANCE
        tensor = to_tensor(ours[value], value.dtype) if is_close else tensor
        if value in operands:
            seen[value] = tensor
        return tensor

    tensors = interpret(graph, inputs, if_close, keep=())
    return [comparable(tensors[value]) for value in results]


def _are_peaks(
    got: np.ndarray, want: torch.Tensor, maps: torch.Tensor, sizes: torch.Tensor
) -> bool:
    """Whether each place holds the maximum of its resized map, but for the resizing's rounding."""
    if got.shape != want.shape:
        return False
    for places, resized in zip(torch.from_numpy(got), resized_maps(maps, sizes), strict=True):
        if places.min() < 0 or places.max() >= resized.shape[1]:
            return False
        shortfall = resized.amax(1) - resized.gather(1, places[:, None])[:, 0]
        if (shortfall > _RESIZING_ERROR * resized.abs().amax(1)).any():
            return False
    return True
