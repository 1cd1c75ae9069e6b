"""Walks an ONNX graph, with its branches and functions, and builds nodes that compute the same."""

import functools
import graphlib
import inspect
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto, helper

from castiron._frontends.onnx.context import Context
from castiron._frontends.onnx.converters.registry import CONVERTERS, Converter
from castiron._frontends.onnx.files import (
    CODES,
    OLDEST_OPSET,
    File,
    Widened,
    domain_of,
    opsets_of,
    type_name,
)
from castiron._ir.graph import Origin, Value
from castiron._reference.tensors import Unsupported
from castiron._support.dtypes import HALVES, DType
from castiron._support.errors import CompileError

_MISSING = object()  # the result of a node that was refused, or that reads such a result
_DEEPEST = 32  # functions and branches inside each other
_MOST_NODES = 1_000_000  # once functions are inlined and loops unrolled
_PLACES_SHOWN = 3

_signature = functools.cache(inspect.signature)


class _Refused(Exception):
    """A nested graph holds a node that is on the list of refusals."""


@dataclass(frozen=True)
class _Scope:
    values: ChainMap[str, Any]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto]  # of the function's call
    caller: str = ""  # the layer name of the node whose function this is
    is_standard: bool = False  # the function is ONNX's, so its nodes mean nothing to the user
    depth: int = 0


class Importer:
    def __init__(self, file: File) -> None:
        self._file, self._count = file, 0
        self._functions = {(domain_of(f), f.name, f.overload): f for f in file.proto.functions}
        self._refusals: dict[str, dict[str, None]] = {}

    def run(self, c: Context, inputs: Mapping[str, Value], outputs: Sequence[str]) -> list[Any]:
        """Only the nodes that these outputs need are converted."""
        scope = _Scope(ChainMap(), opsets_of(self._file.proto), {})
        try:
            return self._graph(c, self._file.proto.graph, scope, inputs, outputs)
        except _Refused:
            raise CompileError("\n".join(self._complaint())) from None
        except Unsupported as reason:
            raise CompileError(f"Cannot compile an output of the model: {reason}.") from None

    def _complaint(self) -> Iterator[str]:
        yield "The model uses operators that castiron cannot compile:"
        for what, places in self._refusals.items():
            yield f"  {what}"
            yield from (f"    in {place}" for place in list(places)[:_PLACES_SHOWN])
            if len(places) > _PLACES_SHOWN:
                yield f"    and in {len(places) - _PLACES_SHOWN} more"
        if any(what.startswith("com.microsoft.") for what in self._refusals):
            yield "Those of com.microsoft come from ONNX Runtime's tools: use the file from before."
        yield "Export the model with other operators, or leave out their results with `outputs`."

    def _graph(
        self,
        c: Context,
        graph: onnx.GraphProto,
        outer: _Scope,
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
    ) -> list[Any]:
        stored: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        stored |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        values = outer.values.new_child({**stored, **inputs})
        return self._nodes(c, graph.node, replace(outer, values=values), outputs)

    def _nodes(
        self, c: Context, nodes: Sequence[NodeProto], scope: _Scope, outputs: Sequence[str]
    ) -> list[Any]:
        scope, origin = replace(scope, depth=scope.depth + 1), c.origin
        needed = _needed(nodes, outputs)
        self._count += len(needed)
        if scope.depth > _DEEPEST or self._count > _MOST_NODES:
            raise CompileError(
                f"The model's functions and branches nest more than {_DEEPEST} deep, or come to "
                f"more than {_MOST_NODES:,} nodes, at {origin}."
            )
        for node in needed:
            name = node.name or f"{node.op_type}:{node.output[0]}"
            if scope.caller:
                name = scope.caller if scope.is_standard else f"{scope.caller}/{name}"
            c.origin = Origin(name)
            try:
                results = self._convert(c, node, scope)
            except (Unsupported, _Refused) as reason:
                if isinstance(reason, Unsupported):
                    if scope.is_standard:
                        raise
                    what = f"{domain_of(node)}.{node.op_type}".lstrip(".")
                    what += f": {reason}" if str(reason) else ""
                    self._refusals.setdefault(what, {})[name] = None
                results = [_MISSING] * len(node.output)
            scope.values.update(zip(node.output, results, strict=False))
        c.origin = origin
        results = [self._read(scope, name) for name in outputs]
        if any(result is _MISSING for result in results):
            raise _Refused
        return results

    def _read(self, scope: _Scope, name: str) -> Any:
        if not name:
            return None
        if name not in scope.values:
            raise CompileError(f"The model is damaged: it reads {name!r}, which nothing defines.")
        if isinstance(found := scope.values[name], onnx.TensorProto | onnx.SparseTensorProto):
            owner = next(level for level in scope.values.maps if name in level)
            found = owner[name] = self._file.tensor(found)
        return found

    def _convert(self, c: Context, node: NodeProto, scope: _Scope) -> Sequence[Any]:
        domain, opset = domain_of(node), scope.opsets.get(domain_of(node), 1)
        function = self._functions.get((domain, node.op_type, node.overload))
        schema = None if function else _schema(node.op_type, opset, domain)
        converter = None if function else CONVERTERS.get((domain, node.op_type))
        if not (function or converter or _has_function(schema)):
            raise Unsupported
        if schema and not domain and _is_obsolete(schema):
            raise Unsupported(f"opset {opset} is too old. Convert it with onnx.version_converter")
        operands = [self._read(scope, name) for name in node.input]
        if any(operand is _MISSING for operand in operands):
            raise _Refused
        while operands and operands[-1] is None:
            operands.pop()
        given = _attributes(node, scope, schema, function)
        if function:
            return self._call(c, node, function, replace(scope, attributes=given), operands)
        if converter:
            c.version = schema.since_version if schema else opset
            c.output_count = max(place for place, name in enumerate(node.output, 1) if name)
            c.outermost_output = node.output[0] if scope.depth == 1 else ""
            if c.outermost_output and operands and isinstance(operands[0], Value):
                c.findings.first_inputs[c.outermost_output] = operands[0].type
            attributes = {name: self._attribute(x, scope) for name, x in given.items()}
            results: list[Any] = _apply(c, converter, schema, operands, attributes)
            if results is not NotImplemented:
                return results
        assert schema
        body = _standard_function(schema, opset, node, given, operands)
        scope = replace(scope, attributes=given, is_standard=True)
        return self._call(c, node, body, scope, operands)

    def _call(
        self, c: Context, node: NodeProto, body: onnx.FunctionProto, scope: _Scope, operands: Any
    ) -> list[Any]:
        values = ChainMap(dict.fromkeys(body.input) | dict(zip(body.input, operands, strict=False)))
        opsets = {**scope.opsets, **opsets_of(body)}
        wanted = [own if name else "" for own, name in zip(body.output, node.output, strict=False)]
        scope = replace(scope, values=values, opsets=opsets, caller=c.origin.module)
        return self._nodes(c, body.node, scope, wanted)

    def _attribute(self, attribute: AttributeProto, scope: _Scope) -> Any:
        found = helper.get_attribute_value(attribute)
        if isinstance(found, onnx.GraphProto):

            def inline(c: Context, operands: Sequence[Any]) -> list[Any]:
                inputs = dict(zip((port.name for port in found.input), operands, strict=True))
                return self._graph(c, found, scope, inputs, [port.name for port in found.output])

            return inline
        if isinstance(found, onnx.TensorProto | onnx.SparseTensorProto):
            return self._file.tensor(found)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in found]
        return found.decode(errors="replace") if isinstance(found, bytes) else found


def _half_result(schema: Any, operands: Sequence[Any]) -> DType | None:
    """The first result's dtype, if that is a half. An exponent or a scale may have its own."""
    formals = zip(operands, schema.inputs if schema else (), strict=False)
    alike = [x for x, formal in formals if formal.type_str == schema.outputs[0].type_str]
    dtypes = (x.dtype for x in alike or operands if isinstance(x, Value))
    return next((dtype for dtype in dtypes if dtype in HALVES), None)


def _apply(
    c: Context, converter: Converter, schema: Any, operands: list[Any], attributes: Any
) -> Any:
    for operand in operands:
        if isinstance(operand, Widened) and not converter.takes_widened:
            raise Unsupported(f"{type_name(operand.code)} tensors are not supported")
    half = _half_result(schema, operands)
    if converter.computes:
        operands = [c.widened(x) if isinstance(x, Value) else x for x in operands]
    try:
        call = _signature(converter.convert).bind(c, *operands, **attributes)
    except TypeError as error:
        raise Unsupported(f"this form of it is not supported ({error})") from None
    try:
        made = converter.convert(*call.args, **call.kwargs)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unsupported(f"its inputs or attributes are not valid ({error!r})") from error
    if made is NotImplemented:
        return made
    results = made if isinstance(made, list) else [made]
    if len(results) < c.output_count:
        raise Unsupported(f"only {len(results)} of its outputs can be given")
    if converter.computes and half:
        return [c.narrowed(x, half) if x and x.dtype == DType.float32 else x for x in results]
    return results


@functools.cache
def _schema(name: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


def _is_obsolete(schema: onnx.defs.OpSchema) -> bool:
    oldest = _schema(schema.name, 9 if schema.name == "Scan" else OLDEST_OPSET, "")
    return oldest is not None and schema.since_version < oldest.since_version


def _has_function(schema: Any) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _attributes(
    node: NodeProto, scope: _Scope, schema: Any, function: onnx.FunctionProto | None
) -> dict[str, AttributeProto]:
    """With the defaults of the operator's version, and with what a function's caller gave."""
    found = {x.name: x for x in function.attribute_proto} if function else dict(_defaults(schema))
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            found[attribute.name] = attribute
        elif attribute.ref_attr_name in scope.attributes:
            found[attribute.name] = scope.attributes[attribute.ref_attr_name]
    return found


@functools.cache
def _defaults(schema: Any) -> Mapping[str, AttributeProto]:
    declared = schema.attributes.items() if schema else ()
    return {name: x.default_value for name, x in declared if x.default_value.type}


def _standard_function(
    schema: Any,
    opset: int,
    node: NodeProto,
    attributes: Mapping[str, AttributeProto],
    operands: Sequence[Any],
) -> onnx.FunctionProto:
    """The operator's definition in terms of others, which may depend on the operands' types."""

    def best(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    def type_of(x: Any) -> onnx.TypeProto:
        if not isinstance(x, Value):
            return onnx.TypeProto()
        shape = [size if isinstance(size, int) else str(size) for size in x.shape]
        return helper.make_tensor_type_proto(CODES[x.dtype], shape)

    if schema.has_function:
        body = schema.get_function_with_opset_version(best(schema.function_opset_versions))
    else:
        names = [name if x else "" for name, x in zip(node.input, operands, strict=False)]
        call = helper.make_node(node.op_type, names, node.output, domain=node.domain)
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                best(schema.context_dependent_function_opset_versions),
                call.SerializeToString(),
                [type_of(x).SerializeToString() for x in operands],
            )
        except (RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise Unsupported(f"its inputs or attributes are not valid ({error})") from None
    if not body:
        raise Unsupported("ONNX does not define it for these inputs and attributes")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    return function


def subgraphs(node: NodeProto) -> Iterator[onnx.GraphProto]:
    return (x.g for x in node.attribute if x.type == AttributeProto.GRAPH and not x.ref_attr_name)


def _reads(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        yield from (name for inner in graph.node for name in _reads(inner) if name not in own)
        yield from (port.name for port in graph.output if port.name not in own)


def _needed(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """In the file's order, unless that has a node before one that it reads."""
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    sources: dict[int, list[int]] = {}
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (place := pending.pop()) not in sources:
            sources[place] = [makers[name] for name in _reads(nodes[place]) if name in makers]
            pending += sources[place]
    if all(source < place for place, some in sources.items() for source in some):
        return [nodes[place] for place in sorted(sources)]
    try:
        return [nodes[place] for place in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError:
        raise CompileError("The model is damaged: its nodes read each other in a circle.") from None
