"""Captures a language model as two methods: `prefill` for many tokens, and `decode` for one."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import Dim

from castiron._frontends.hub import pretrained
from castiron._frontends.hub.cache_layout import CacheLayout
from castiron._frontends.hub.decisions import OtherPath, without_decisions
from castiron._frontends.hub.lengths import longest_agreement, why_not_steppable, why_unusual
from castiron._frontends.hub.own_text import own_texts
from castiron._frontends.hub.stepper import Step, Stepper
from castiron._frontends.torch.advice import summary
from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.exporting import export
from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.sources import Source
from castiron._frontends.torch.splicing import with_decompositions_spliced
from castiron._ir.builder import Builder
from castiron._ir.conditions import at_most
from castiron._ir.dynamic import Bind, Check
from castiron._ir.graph import Graph, Node, State, TensorType, Value, Write
from castiron._ir.sizes import Size, Symbol, maximum, minimum, symbols
from castiron._passes.form_loops import form_loops
from castiron._passes.index_experts import index_experts
from castiron._passes.matvecs_as_linears import matvecs_as_linears
from castiron._passes.specialise_sizes import specialise_sizes
from castiron._reference.model import Inputs, Signature
from castiron._reference.tensors import to_array
from castiron._support.dtypes import DType
from castiron._support.errors import CompileError
from castiron.llm._contents import CACHE_TYPES, Contents
from castiron.llm._settings import why_not_followed

_LONGEST_CHUNK = 512  # the arena grows with it
_OTHER_ANSWERS = (
    "past {} tokens, transformers gives other answers than a cache of the whole text does, as "
    "when a model rescales its rotary positions, runs out of learned ones, or has a window in its "
    "cache but not in its mask"
)
_NO_CACHE = (
    "it keeps nothing in transformers' usual cache: it has a state of its own kind, or reads the "
    "whole text again for each token"
)
_OWN_MEMORY = "it changes its own buffers as it runs"
_NO_WAY_BACK = (
    "position is before the end of the last call, and this model's recurrent state cannot go "
    "back. Go on from that end, or start again at position 0"
)
_PAST_THE_WINDOW = (
    "position is more than {} tokens before the furthest that was read, and this model's sliding "
    "window has dropped those before it. Give a later position, or start again at position 0"
)


def capture_methods(
    source: str | os.PathLike[str], context: int | None, cache: str
) -> tuple[dict[str, TorchModel], dict[str, bytes], list[str]]:
    """The methods, the attachments that generating needs, and notes for the user."""
    if cache not in CACHE_TYPES:
        raise CompileError(f"cache must be {' or '.join(CACHE_TYPES)}; got {cache!r}.")
    source = os.fsdecode(source)
    model, contents = pretrained.load(source, context)
    step, tokens = _checked_step(source, model)
    notes, usual = list[str](), contents.context

    def shorten(longest: int, cause: str) -> Contents:
        if longest < pretrained.SHORTEST_CONTEXT:
            raise pretrained.unsupported(source, model.config, cause)
        if context is not None:
            raise CompileError(
                f"{source} cannot have a context of {context}: {cause}. Give at most {longest}."
            )
        notes[:] = [f"The context is {longest} tokens, not {usual}: {cause}."]
        return replace(contents, context=longest)

    if (longest := longest_agreement(model, step, tokens, usual)) < usual:
        contents = shorten(longest, _OTHER_ANSWERS.format(longest))
    while True:
        chunk = min(contents.context, _LONGEST_CHUNK)
        step.layout = step.layout.with_rings(contents.context, chunk)
        contents = _with_rewinding(contents, step.layout, chunk)
        stepper = Stepper(step, contents, getattr(torch, cache))
        try:
            traced = _capture_for_any_length(stepper, tokens, chunk, contents)
            break
        except OtherPath as cause:
            contents = shorten(cause.longest, str(cause))
    if problem := why_not_followed(contents.settings):
        notes.append(f"The model's generation config asks for too much: {problem}.")
    if traced.graph.state[len(stepper.cache) + (contents.rewind is not None) :]:
        raise pretrained.unsupported(source, model.config, _OWN_MEMORY)
    (count,) = symbols(traced.graph.inputs[0].shape[0])

    def method(graph: Graph, *example: Any) -> _Method:
        source = replace(traced.source, example=(example, {}), eager=lambda: stepper)
        return _Method(form_loops(graph), traced.signature, source)

    # Verification also tries the longest chunk at this position. It is where a ring wraps round,
    # and with a recurrent state it is 0, where the model's own code for a prompt gives the answer.
    start = min(max(contents.forgets_after - 2, 2), contents.context - chunk)
    start = 0 if contents.rewind == 0 else start
    texts = functools.cache(lambda: list(own_texts(model, contents.context)))
    methods: dict[str, TorchModel] = {
        "prefill": replace(method(traced.graph, tokens, start), texts=texts),
        "decode": method(specialise_sizes(traced.graph, {count: 1}), tokens[:1], max(start, 3)),
    }
    return methods, contents.attachments(), notes


@dataclass(frozen=True)
class _Method(TorchModel):
    texts: Callable[[], Sequence[torch.Tensor]] = tuple

    def typical_calls(self) -> Sequence[Inputs]:
        return [[text, torch.tensor(0)] for text in self.texts()]

    def following(self, earlier: Inputs, inputs: Inputs) -> Inputs:
        tokens, position = earlier
        return [inputs[0], position + len(tokens)]

    def _own_copy(self, module: nn.Module) -> nn.Module:
        """A Stepper changes nothing but its own attributes."""
        return copy.copy(module)


def _checked_step(source: str, model: Any) -> tuple[Step, torch.Tensor]:
    """And a short prompt."""
    try:
        vocabulary = model.get_input_embeddings().num_embeddings
        tokens = torch.randint(vocabulary, (5,), generator=torch.Generator().manual_seed(0))
        step = Step(model, tokens)
    except Exception as failure:
        cause = f"it does not run on tokens and transformers' usual cache ({summary(failure)})"
        raise pretrained.unsupported(source, model.config, why_unusual(model) or cause) from failure
    if reason := why_not_steppable(model, step, tokens) if step.layout.slots else _NO_CACHE:
        raise pretrained.unsupported(source, model.config, why_unusual(model) or reason)
    return step, tokens


def _with_rewinding(contents: Contents, layout: CacheLayout, chunk: int) -> Contents:
    if any(slot.is_rewritten for slot in layout.slots):
        return replace(contents, rewind=0)
    if rings := [slot.ring for slot in layout.slots if slot.ring]:
        return replace(contents, rewind=chunk, forgets_after=min(rings))
    return replace(contents, rewind=None, forgets_after=0)


def _capture_for_any_length(
    stepper: Stepper, tokens: torch.Tensor, chunk: int, contents: Contents
) -> TorchModel:
    """PyTorch fixes a size of 1, such as a short text's count of blocks. A long text has more."""
    try:
        return _capture(stepper, tokens, 1, chunk, contents)
    except OtherPath:
        count = chunk // 2 | 1  # with an even start, the text ends within a block
        start = max((contents.context - count) // 4 * 2, 2)
        with contextlib.suppress(OtherPath, CompileError):
            many = tokens[torch.arange(count) % len(tokens)]
            return _capture(stepper, many, start, chunk, contents)
        raise


def _capture(
    stepper: Stepper, tokens: torch.Tensor, start: int, chunk: int, contents: Contents
) -> TorchModel:
    """Exports the Step, and makes state of the cache that it takes and returns."""
    count, position = Dim.DYNAMIC(min=1, max=chunk), Dim.DYNAMIC(min=0, max=contents.context - 1)
    sizes = ({0: count}, position, [None] * len(stepper.cache))
    example: Any = ((tokens, start, stepper.cache), {})
    program, declared = export(stepper.step.for_export(), example, sizes)
    program = with_decompositions_spliced(program)
    source = Source(program, example, lambda: stepper.step, declared, wants_all_guards=True)
    (step,) = capture([source], None)
    graph, old = matvecs_as_linears(index_experts(step.graph)), step.signature
    graph = without_decisions(graph, stepper.step, tokens, contents.context)
    cache = graph.inputs[2:]
    graph = replace(
        graph,
        inputs=graph.inputs[:2],
        nodes=tuple(map(_by_own_path, graph.nodes)),
        outputs=graph.outputs[:1],
        state=(*map(State, cache, map(to_array, stepper.cache)), *graph.state),
        writes=tuple(map(Write, cache, graph.outputs[1:])),
    )
    graph = _checking_position(graph, contents)
    names = old.input_names[:2]
    signature = Signature(
        old.parameters[:2], names, (0, 1), names, {"tensor": 0}, ("logits",), (0,)
    )
    return TorchModel(graph, signature, step.source)


def _by_own_path(node: Node) -> Node:
    """Messages and `keep_float` name modules as the user's model does, without the Step."""
    path = node.origin.module.partition(".")[2]
    return replace(node, origin=replace(node.origin, module=path))


def _checking_position(graph: Graph, contents: Contents) -> Graph:
    """Said to PyTorch, which takes every count to be 2 or more, it would bar the last position."""
    b, (bind, *rest) = Builder(), graph.nodes
    b.append(bind)
    (position,), (count,), context = bind.op.binds, graph.inputs[0].shape, contents.context
    message = f"position and the count of tokens must add up to at most the context of {context}"
    b.add(Check(at_most(position + count, context), message))
    if contents.rewind is not None:
        furthest = State(Value(TensorType(DType.int64, ())), np.zeros((), np.int64))
        write = _check_resumable(b, furthest.value, position, count, contents)
        graph = replace(graph, state=(*graph.state, furthest), writes=(*graph.writes, write))
    return replace(graph, nodes=(*b.nodes, *rest))


def _check_resumable(
    b: Builder, furthest: Value, position: Size, count: Size, contents: Contents
) -> Write:
    """As `Contents.resumable`."""
    assert contents.rewind is not None
    read = b.apply("mul", furthest, minimum(position, 1))
    spare = b.apply("sub", maximum(position + contents.rewind, contents.forgets_after), read)
    message = _PAST_THE_WINDOW.format(contents.rewind) if contents.rewind else _NO_WAY_BACK
    b.add(Bind(Symbol("spare", 0, contents.context + contents.rewind), message), spare)
    return Write(furthest, b.apply("maximum", read, position + count))
