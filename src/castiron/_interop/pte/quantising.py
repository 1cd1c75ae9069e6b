"""Quantises an exported Graph with a backend's own quantiser, whose patterns it matches."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from castiron._interop.pte.backends import Backend
from castiron._interop.pte.calls import node_of
from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.graph import Graph, Node
from castiron._quantise.noise import is_magnitude, loss_of
from castiron._quantise.recipe import Recipe
from castiron._quantise.schemes import is_layer, weight_of
from castiron._reference.tensors import comparable
from castiron._verify.noise import WithinNoise, limit_for
from castiron._verify.reference import Reference

# Two right implementations round differently here and there, and drift apart. The noise of each
# stays alike, so one bit more than PyTorch's own run of the quantised graph has is a fault.
_SLACK_DECIBELS = 6
_ALWAYS_ENOUGH = 60


def quantised(
    program: ExportedProgram,
    graph: Graph,
    backend: Backend,
    recipe: Recipe,
    samples: Iterable[Sequence[Tensor]],
) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    chosen = {x for x in _up_to_last_layers(graph) if not recipe.keeps_float(x.origin.module)}
    # A mask's infinities would leave its scores no levels.
    chosen = {node for node in chosen if not isinstance(node.op, Attention)}
    if recipe.quantize == "int8-dynamic":
        chosen = {node for node in chosen if isinstance(node.op, ops.Linear)}
    if not chosen:
        raise recipe.suits_no_layer()
    quantiser = backend.quantiser(lambda x: x.op != "call_function" or node_of(graph, x) in chosen)
    observed = prepare_pt2e(program.module(check_guards=False), quantiser)
    with torch.no_grad():
        for inputs in samples:
            observed(*inputs)
    converted: fx.GraphModule = convert_pt2e(observed)
    if not any("dequantize" in str(node.target) for node in converted.graph.nodes):
        raise recipe.suits_no_layer()
    return converted


def within_noise(reference: Reference, module: nn.Module) -> tuple[Reference, dict[str, float]]:
    """A reference that allows what quantisation costs `module`, and each output's decibels."""
    with torch.no_grad():
        results = map(comparable, module(*reference.first_inputs))
    noise, limits = {}, {}
    graph = reference.model.graph
    wanted = zip(reference.names, graph.outputs, reference.answers[0], strict=True)
    for got, (name, value, want) in zip(results, wanted, strict=True):
        loss = loss_of(got, want, of_magnitudes := is_magnitude(graph, value))
        limits[name] = limit_for(loss, _ALWAYS_ENOUGH, _SLACK_DECIBELS)
        if of_magnitudes:
            noise[name] = loss.decibels
    loose = WithinNoise(reference.model, reference.first_inputs, reference.where, limits=limits)
    return loose, noise


def _up_to_last_layers(graph: Graph) -> set[Node]:
    """What follows stays float: a detector joins pixels and probabilities in one tensor there."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = (user for value in node.outputs for user in graph.users.get(value, ()))
        # A layer with one output only weighs its inputs, as in a detector's decoding.
        is_wide = is_layer(node) and weight_of(node).shape[0] != 1
        if is_wide or any(user in found for user in readers):
            found.add(node)
    return found
