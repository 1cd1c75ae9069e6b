"""Turns an exported program into a Graph: its inputs, state, guards and results."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from castiron._frontends.torch.decisions import Decision
from castiron._frontends.torch.dimensions import input_symbols, refuse_fixed_dims
from castiron._frontends.torch.frame import Frame
from castiron._frontends.torch.guards import enforce_guards
from castiron._frontends.torch.importer import Importer, needed_for
from castiron._frontends.torch.limits import Limits
from castiron._frontends.torch.ranges import Ranges
from castiron._frontends.torch.refusals import Refusals
from castiron._frontends.torch.scalars import as_tensor
from castiron._frontends.torch.signature import user_inputs
from castiron._frontends.torch.sources import Source
from castiron._frontends.torch.state import STATE_WRITES, States, stored
from castiron._frontends.torch.symbolic import Sizes, limits
from castiron._ir.graph import Graph, TensorType, Value, Write
from castiron._ir.requirements import fits, same
from castiron._ir.rewrite import drop_dead_code
from castiron._ir.sizes import Shape, symbols, upper
from castiron._reference.model import Signature
from castiron._reference.tensors import Unsupported, to_constant
from castiron._reference.torch_private import traced_expr
from castiron._support.dtypes import DType
from castiron._support.errors import CompileError

_NUMBER_TYPES = {
    torch.SymInt: DType.int64,
    torch.SymFloat: DType.float64,
    torch.SymBool: DType.bool,
}


def import_program(
    source: Source,
    program: ExportedProgram,
    signature: Signature,
    states: States,
    whole_resizes: bool,
    calls_torch: bool,
    decisions: Sequence[Decision],
    ranges: Ranges | None,
    limits: Limits,
) -> Graph:
    """`program` is the source's, made convertible."""
    specs = program.graph_signature
    results = list(zip(specs.output_specs, program.graph.output_node().args[0], strict=True))
    returned = [node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT]
    outputs = [returned[place] for place in signature.kept]
    writes = [(spec, node) for spec, node in results if spec.target]
    needed = needed_for(program.graph, [*outputs, *(node for _, node in writes)])

    sizes = _declared_sizes(program, ranges) if ranges else _input_sizes(source, program, signature)
    sizes.frame.limits = limits
    importer = Importer(sizes, Refusals())
    shapes = (ranges.shapes.get(place) if ranges else None for place in signature.taken)
    importer.context.whole_resizes, importer.context.calls_torch = whole_resizes, calls_torch
    inputs, names, stores = {}, iter(signature.input_names), {}
    written = {spec.target for spec, _ in writes if spec.kind in STATE_WRITES}
    for spec, node in zip(
        specs.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
    ):
        if isinstance(spec.arg, ConstantArgument):
            importer.values[node] = spec.arg.value
        elif spec.kind == InputKind.USER_INPUT:
            inputs[node.name] = _define_input(importer, node, next(names), next(shapes))
        elif (node in needed or spec.target in written) and spec.kind != InputKind.TOKEN:
            importer.attempt(node, _read_stored, program, spec.target, states)
            stores[spec.target] = importer.values[node]
    _refuse_aliased_state(stores, written)
    arguments = dict(zip(signature.argument_paths, user_inputs(program), strict=True))
    enforce_guards(source, program, sizes, arguments, decisions)
    if ranges:
        _enforce_traced_ranges(program, sizes)
    importer.run(program.graph, needed)
    importer.refusals.raise_if_any()

    def result(node: fx.Node) -> Value:
        found, example = importer.values[node], node.meta["val"]
        if isinstance(found, Value):
            return found
        return as_tensor(importer.context, found, _NUMBER_TYPES[type(example)])

    def write(spec: Any, node: fx.Node) -> Write:
        target = (stores if spec.kind in STATE_WRITES else inputs)[spec.target]
        value = importer.context.cast(result(node), target.dtype)
        return Write(target, importer.context.expand(value, target.shape))

    graph = Graph(
        inputs=tuple(inputs.values()),
        nodes=(),
        outputs=tuple(map(result, outputs)),
        state=tuple(states.all),
        writes=tuple(write(spec, node) for spec, node in writes),
    )
    frame = importer.context
    return drop_dead_code(replace(graph, nodes=tuple(frame.nodes), guards=tuple(frame.guards)))


def _input_sizes(source: Source, program: ExportedProgram, signature: Signature) -> Sizes:
    fakes = user_inputs(program)
    tensors = {
        place: (name, fakes[place])
        for place, name in zip(signature.taken, signature.input_names, strict=True)
        if isinstance(fakes[place], torch.Tensor)
    }
    ranges = (source.program.range_constraints, program.range_constraints)
    exported = user_inputs(source.program)
    for place, (name, fake) in tensors.items():
        refuse_fixed_dims(name, place, exported[place], fake, ranges[0], source.declared)
    symbols = input_symbols(tensors, ranges, source.declared)
    frame = Frame()
    frame.guarded.update(symbols.values())
    return Sizes(frame, program.range_constraints, symbols)


def _declared_sizes(program: ExportedProgram, ranges: Ranges) -> Sizes:
    fakes, sizes = user_inputs(program), Sizes(Frame(), program.range_constraints, {})
    for place, shape in ranges.shapes.items():
        sizes.frame.guarded.update(*map(symbols, shape))
        for traced, size in zip(fakes[place].shape, shape, strict=True):
            if not isinstance(traced, int) and traced_expr(traced).is_Symbol:
                sizes.known.setdefault(traced_expr(traced), size)
    return sizes


def _enforce_traced_ranges(program: ExportedProgram, sizes: Sizes) -> None:
    """Once a guard has narrowed a range, the tracer records no other that follows from it."""
    for symbol, size in sizes.known.items():
        if symbol in program.range_constraints and symbols(size) <= sizes.frame.guarded:
            lowest, highest = limits(program.range_constraints[symbol])
            for holds, text in (fits(lowest, size), fits(size, min(highest, upper(size)))):
                sizes.frame.require(holds, f"the model was exported for sizes with {text}", True)


def _define_input(importer: Importer, node: fx.Node, name: str, shape: Shape | None) -> Value:
    example, sizes = node.meta["val"], importer.sizes
    try:
        if isinstance(example, torch.Tensor):
            traced = sizes.type(example)
            declared = (*shape, *traced.shape[example.ndim :]) if shape else traced.shape
            value = Value(replace(traced, shape=declared), name=name)
            importer.values[node] = sizes.conformed(value, traced)
            return value
        if not isinstance(example, torch.SymInt):
            raise Unsupported("a dynamic float or bool must be given as a tensor")
    except Unsupported as reason:
        raise CompileError(f"Cannot compile the input {name!r}: {reason}.") from None
    value = Value(TensorType(DType.int64, ()), name=name)
    number = sizes.frame.bind(value, *sizes.range_of(example), name=name)
    sizes.learn(example, number)
    sizes.frame.need(same(number, sizes.size(example)))
    importer.values[node] = number
    return value


def _read_stored(program: ExportedProgram, name: str, states: States) -> Value:
    if (tensor := stored(program, name)).is_floating_point() and tensor.element_size() == 1:
        owner = re.sub(r"parametrizations\.(\w+)\.original\d+$", r"\1", name)  # a subclass's
        raise CompileError(
            f"The model's {owner!r} is {str(tensor.dtype).removeprefix('torch.')}, for which "
            "castiron has no kernels. Quantise to integers instead, as with torchao's "
            'Int8WeightOnlyConfig, or give the float model with quantize="w8".'
        )
    contents = to_constant(tensor)
    state = states.find(program, name, contents)
    return state.value if state else contents


def _refuse_aliased_state(stores: dict[Any, Value], written: set[Any]) -> None:
    """The exported graph would not show one name the writes that go through the other."""
    for name in sorted(written):
        for other, value in stores.items():
            if other != name and value is stores[name]:
                raise CompileError(
                    f"The model writes to {name!r}, and reads the same memory as {other!r}. "
                    "Use it under one name."
                )
