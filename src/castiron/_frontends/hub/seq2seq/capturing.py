"""Makes methods of Steps, which share their cache as state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from castiron._frontends.hub.seq2seq.steps import Results, Step
from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.sources import open_source
from castiron._ir.graph import State, Write
from castiron._ir.rewrite import map_values
from castiron._ir.sizes import symbols
from castiron._passes.specialise_sizes import specialise_sizes
from castiron._reference.model import Signature
from castiron._reference.tensors import to_array


class Stepper(nn.Module):
    """A Step that keeps its cache, in a list that others may share."""

    def __init__(self, step: Step, cache: list[Tensor]) -> None:
        super().__init__()
        self.step, self.cache = step, cache
        self.eval()

    def forward(self, *inputs: Any) -> Tensor:
        results: Results = self.step(*inputs, self.cache)
        self.cache[: len(results) - 1] = results[1:]
        return results[0]


def capture_step(
    step: Step, example: Sequence[Any], sizes: Sequence[Any], cache: list[Tensor]
) -> TorchModel:
    """`sizes` are the dynamic shapes of `example`, which is without the cache."""
    source = open_source(step, (*example, cache), None, (*sizes, [None] * len(cache)))
    (traced,) = capture([source], None)
    graph, old, count = traced.graph, traced.signature, len(example)
    kept = graph.inputs[count:]
    graph = replace(
        graph,
        inputs=graph.inputs[:count],
        outputs=graph.outputs[:1],
        state=tuple(map(State, kept, map(to_array, cache))),
        writes=tuple(map(Write, kept, graph.outputs[1:])),
    )
    names, taken = old.input_names[:count], tuple(range(count))
    signature = Signature(
        old.parameters[:count], names, taken, names, {"tensor": 0}, ("logits",), (0,)
    )
    source = replace(source, example=(tuple(example), {}), eager=lambda: Stepper(step, cache))
    return by_own_paths(TorchModel(graph, signature, source))


def for_one_token(method: TorchModel, *example: Any) -> TorchModel:
    """The method where its first input has one element, which runs faster than at any size."""
    (count,) = symbols(method.graph.inputs[0].shape[0])
    source = replace(method.source, example=(example, {}))
    return replace(method, graph=specialise_sizes(method.graph, {count: 1}), source=source)


def sharing_state(methods: Mapping[str, TorchModel]) -> dict[str, TorchModel]:
    """Gives all of them the first one's."""
    state = next(iter(methods.values())).graph.state

    def sharing(method: TorchModel) -> TorchModel:
        same = {own.value: x.value for own, x in zip(method.graph.state, state, strict=False)}
        graph = map_values(method.graph, lambda value: same.get(value, value))
        return replace(method, graph=replace(graph, state=state))

    return {name: sharing(method) for name, method in methods.items()}


def by_own_paths(method: TorchModel) -> TorchModel:
    """Messages and `keep_float` name modules as the user's model does, without its wrapper."""
    return with_paths(method, lambda path: path.partition(".")[2])


def with_paths(method: TorchModel, rename: Callable[[str], str]) -> TorchModel:
    nodes = method.graph.nodes
    named = (replace(x, origin=replace(x.origin, module=rename(x.origin.module))) for x in nodes)
    return replace(method, graph=replace(method.graph, nodes=tuple(named)))
