"""Captures a language model as two methods: `prefill` for many tokens, and `decode` for one."""

import os
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim

from castiron._frontends.hub import pretrained
from castiron._frontends.hub.lengths import longest_agreement, why_not_steppable
from castiron._frontends.hub.stepper import Step, Stepper
from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.sources import open_source
from castiron._ir.builder import Builder
from castiron._ir.conditions import at_most
from castiron._ir.dynamic import Check
from castiron._ir.graph import Graph, Node, State, Write
from castiron._ir.sizes import symbols
from castiron._passes.specialise_sizes import specialise_sizes
from castiron._reference.model import Signature
from castiron._reference.tensors import to_array
from castiron._support.errors import CompileError
from castiron.llm._contents import CACHE_TYPES
from castiron.llm._settings import why_not_followed

_LONGEST_CHUNK = 512  # the arena grows with it
_OTHER_ANSWERS = (
    "past {} tokens, transformers gives other answers than a cache of the whole text does, as "
    "when a model rescales its rotary positions, or has a window in its cache but not in its mask"
)


def capture_methods(
    source: str | os.PathLike[str], context: int | None, cache: str
) -> tuple[dict[str, TorchModel], dict[str, bytes], list[str]]:
    """The methods, the attachments that generating needs, and notes for the user."""
    if cache not in CACHE_TYPES:
        raise CompileError(f"cache must be {' or '.join(CACHE_TYPES)}; got {cache!r}.")
    source = os.fsdecode(source)
    model, contents = pretrained.load(source, context)
    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (5,), generator=torch.Generator().manual_seed(0))
    step, notes = Step(model), []
    if reason := why_not_steppable(model, step, tokens):
        raise pretrained.unsupported(source, model.config, reason)
    if (longest := longest_agreement(model, step, tokens, contents.context)) < contents.context:
        cause = _OTHER_ANSWERS.format(longest)
        if longest < pretrained.SHORTEST_CONTEXT:
            raise pretrained.unsupported(source, model.config, cause)
        if context is not None:
            raise CompileError(
                f"{source} cannot have a context of {context}: {cause}. Give at most {longest}."
            )
        notes.append(f"The context is {longest} tokens, not {contents.context}: {cause}.")
    if problem := why_not_followed(contents.settings):
        notes.append(f"The model's generation config asks for too much: {problem}.")
    context, chunk = longest, min(longest, _LONGEST_CHUNK)

    stepper = Stepper(step, context, getattr(torch, cache))
    traced = _capture(stepper, tokens, chunk, context)
    (count,) = symbols(traced.graph.inputs[0].shape[0])

    def method(graph: Graph, *example: Any) -> TorchModel:
        source = replace(traced.source, example=(example, {}), eager=lambda: stepper)
        return TorchModel(graph, traced.signature, source)

    methods = {
        # Verification also tries the longest chunk at this position.
        "prefill": method(traced.graph, tokens, min(2, context - chunk)),
        "decode": method(specialise_sizes(traced.graph, {count: 1}), tokens[:1], 3),
    }
    return methods, replace(contents, context=context).attachments(), notes


def _capture(stepper: Stepper, tokens: torch.Tensor, chunk: int, context: int) -> TorchModel:
    """Exports the Step, and makes state of the cache that it takes and returns."""
    count, position = Dim.DYNAMIC(min=1, max=chunk), Dim.DYNAMIC(min=0, max=context - 1)
    sizes = ({0: count}, position, [None] * len(stepper.cache))
    (step,) = capture([open_source(stepper.step, (tokens, 1, stepper.cache), None, sizes)], None)
    graph, old = step.graph, step.signature
    cache = graph.inputs[2:]
    graph = replace(
        graph,
        inputs=graph.inputs[:2],
        nodes=tuple(map(_by_own_path, _checking_room(graph, context))),
        outputs=graph.outputs[:1],
        state=tuple(map(State, cache, map(to_array, stepper.cache))),
        writes=tuple(map(Write, cache, graph.outputs[1:])),
    )
    names = old.input_names[:2]
    signature = Signature(
        old.parameters[:2], names, (0, 1), names, {"tensor": 0}, ("logits",), (0,)
    )
    return TorchModel(graph, signature, step.source)


def _by_own_path(node: Node) -> Node:
    """Messages and `keep_float` name modules as the user's model does, without the Step."""
    path = node.origin.module.partition(".")[2]
    return replace(node, origin=replace(node.origin, module=path))


def _checking_room(graph: Graph, context: int) -> list[Node]:
    """Said to PyTorch, which takes every count to be 2 or more, it would bar the last position."""
    b, (bind, *rest) = Builder(), graph.nodes
    b.append(bind)
    (position,), (count,) = bind.op.binds, graph.inputs[0].shape
    message = f"position and the count of tokens must add up to at most the context of {context}"
    b.add(Check(at_most(position + count, context), message))
    return [*b.nodes, *rest]
