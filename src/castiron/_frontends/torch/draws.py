"""Makes an exported program draw from a stream of its own, which is a buffer like any other.

Draws are numbered as they run in PyTorch, also those whose numbers nothing reads. So this comes
before decomposing, which drops those. A branch or a loop takes the stream, and returns it advanced.
"""

import copy
import functools
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument

from castiron._frontends.torch.aliases import writes
from castiron._frontends.torch.converters.registry import Context, moves
from castiron._frontends.torch.importer import needed_for
from castiron._frontends.torch.origins import origin_of
from castiron._ir.draws import STREAM, RandomBits
from castiron._ir.graph import Value
from castiron._reference.distributions import is_draw, sample
from castiron._reference.draws import random_bits
from castiron._reference.torch_private import assert_async, pytree, with_graph, with_signature
from castiron._support.errors import CompileError

_INITIAL = torch.zeros(3, dtype=torch.int64)  # one tensor, so that methods share their stream
_NEW_CALL = "castiron: a new call"
_DROPOUT_LAYERS = "torch.nn.modules.dropout."


@torch.library.custom_op("castiron::random_bits", mutates_args=())
def _random_bits(stream: Tensor, number: int, shape: Sequence[int]) -> Tensor:
    return random_bits(stream, number, shape)


_random_bits.register_fake(lambda stream, number, shape: stream.new_empty(shape))


@moves("castiron::random_bits")
def _convert(c: Context, stream: Value, number: int, _: Any) -> Value:
    return c.add(RandomBits(number, c.result.shape), stream)


def mark_new_call() -> None:
    """In a trace of several calls, of which a program takes one, each numbers its draws from 0."""
    assert_async(torch.ones((), dtype=torch.bool), _NEW_CALL)


def used_draws(program: ExportedProgram, kept: Collection[int] | None = None) -> list[fx.Node]:
    """The nodes that draw, or hold a draw, for a write or for one of the results `kept`."""
    if not (drawing := list(filter(_draws, program.graph.nodes))):
        return []
    specs = program.graph_signature.output_specs
    results = list(zip(specs, program.graph.output_node().args[0], strict=True))
    returned = [node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT]
    ends = [node for place, node in enumerate(returned) if kept is None or place in kept]
    ends += (node for spec, node in results if spec.target)
    ends += (node for node in program.graph.nodes if writes(node.target))
    needed = needed_for(program.graph, ends)
    return [node for node in drawing if node in needed]


def with_own_draws(program: ExportedProgram, kept: Collection[int]) -> ExportedProgram:
    """The result must be decomposed. One that draws only numbers that it ignores stays as it is."""
    if not (used := used_draws(program, kept)):
        return program
    specs = list(program.graph_signature.input_specs)
    place = sum(spec.kind in (InputKind.TOKEN, InputKind.PARAMETER) for spec in specs)
    specs.insert(place, InputSpec(InputKind.BUFFER, TensorArgument(STREAM), STREAM, False))
    example: Any = next(filter(torch.is_tensor, pytree.tree_leaves(used[0].meta["val"])))
    program = with_graph(program, copy.deepcopy(program.graph))
    program = with_signature(program, replace(program.graph_signature, input_specs=specs))
    program.constants[STREAM] = _INITIAL

    module = program.graph_module
    stream = _add_input(module.graph, place)
    stream.meta["val"] = example.fake_mode.from_tensor(_INITIAL, static_shapes=True)
    _thread(module, stream)
    with module.graph.inserting_before(module.graph.output_node()):
        module.graph.call_function(_end_call, (stream,))
    module.recompile()
    return program


# The nodes that this adds to a graph. Decomposing traces through them.


def _draw(stream: Tensor, number: int, target: Any, *args: Any, **kwargs: Any) -> Any:
    return sample(functools.partial(_random_bits, stream, number), target, args, kwargs)


def _advanced(stream: Tensor, draws: int) -> Tensor:
    return stream + (torch.arange(3) == 2) * draws


def _for_each_turn(stream: Tensor, rows: Tensor, draws: int) -> Tensor:
    return stream + (torch.arange(3) == 2) * draws * torch.arange(rows.shape[0])[:, None]


def _after_turns(stream: Tensor, rows: Tensor, draws: int) -> Tensor:
    return _advanced(stream, rows.shape[0] * draws)


def _end_call(stream: Tensor) -> None:
    stream.add_(torch.arange(3) == 1)


def _draws(node: fx.Node) -> bool:
    inner = (x for _, module in _subgraphs(node) for x in module.graph.nodes)
    return is_draw(node.target, node.args, node.kwargs) or any(map(_draws, inner))


def _subgraphs(node: fx.Node) -> Iterator[tuple[int, fx.GraphModule]]:
    """Each with its place among the node's arguments."""
    for place, argument in enumerate(node.args):
        if isinstance(argument, fx.Node) and argument.op == "get_attr":
            found = operator.attrgetter(str(argument.target))(node.graph.owning_module)
            if isinstance(found, fx.GraphModule):
                yield place, found


def _thread(module: fx.GraphModule, start: fx.Node, number: int = 0) -> tuple[fx.Node, int]:
    """Rewrites its draws. Returns the last stream, and how many draws were made after that."""
    stream = start
    for node in [x for x in module.graph.nodes if _draws(x) or _NEW_CALL in x.args]:
        if _NEW_CALL in node.args:
            stream, number = start, 0
        elif any(_subgraphs(node)):
            with module.graph.inserting_before(node):
                stream = module.graph.call_function(_advanced, (stream, number))
            stream, number = _thread_through(module, node, stream)
        elif not _is_dropout_layer(node):
            node.target, node.args = _draw, (stream, number, node.target, *node.args)
            node.kwargs = {k: x for k, x in node.kwargs.items() if k != "generator"}
            number += 1
    return stream, number


def _is_dropout_layer(node: fx.Node) -> bool:
    """One that draws was left in training mode. That is mostly a mistake, and is refused later."""
    kinds = [str(kind) for _, kind in (node.meta.get("nn_module_stack") or {}).values()]
    return any(kind.startswith(_DROPOUT_LAYERS) for kind in kinds[-1:])


def _thread_through(module: fx.GraphModule, node: fx.Node, stream: fx.Node) -> tuple[fx.Node, int]:
    graph, name = module.graph, getattr(node.target, "__name__", "")
    args: list[Any] = list(node.args)
    places = [place for place, _ in _subgraphs(node)]
    result, number = len(node.meta["val"]), 0

    def rewrite(place: int, taken: int, returned: int | None, first: int = 0) -> int:
        """Has a subgraph take the stream there, and return it there. Else gives its draws."""
        old = dict(_subgraphs(node))[place]
        new = fx.GraphModule(old, copy.deepcopy(old.graph))
        start = _add_input(new.graph, taken)
        last, count = _thread(new, start, first)
        if returned is not None:
            _add_output(new.graph, returned, last, count)
        elif last is not start:
            raise _too_nested(node)
        new.recompile()
        module.add_submodule(path := f"{node.name}_drawing_{place}", new)
        with graph.inserting_before(node):
            args[place] = graph.get_attr(path)
        return count

    if name == "cond":
        for place in places:
            rewrite(place, len(args[3]), result)
        args[3] = (*args[3], stream)
    elif name == "while_loop":
        number = rewrite(0, result, None)
        rewrite(1, result, result, number)
        args[2] = (*args[2], stream)
    elif name == "scan":
        rewrite(0, result := len(args[1]), result)
        args[1] = [*args[1], stream]
    elif name == "map_impl":
        turns = (stream, args[1][0], rewrite(0, len(args[1]), None))
        with graph.inserting_before(node):
            args[1] = [*args[1], graph.call_function(_for_each_turn, turns)]
            node.args = tuple(args)
            return graph.call_function(_after_turns, turns), 0
    elif name.startswith("wrap_with_"):  # torch.no_grad, or autocast
        rewrite(places[0], len(args) - places[0] - 1, result)
        args.append(stream)
    else:
        raise _too_nested(node)
    node.args = tuple(args)
    for user in list(node.users):
        if isinstance(at := user.args[1], int) and at >= result:
            user.update_arg(1, at + 1)
    with graph.inserting_after(node):
        return graph.call_function(operator.getitem, (node, result)), number


def _add_input(graph: fx.Graph, place: int) -> fx.Node:
    with graph.inserting_before(list(graph.nodes)[place]):
        return graph.placeholder(STREAM)


def _add_output(graph: fx.Graph, place: int, stream: fx.Node, number: int) -> None:
    output = graph.output_node()
    results = pytree.tree_leaves(output.args[0])
    with graph.inserting_before(output):
        results.insert(place, graph.call_function(_advanced, (stream, number)))
    output.args = (tuple(results),)


def _too_nested(node: fx.Node) -> CompileError:
    return CompileError(
        f"{origin_of(node)}: castiron cannot number the random draws inside this "
        f"{getattr(node.target, '__name__', '')}. Draw before it, and pass the numbers in."
    )
