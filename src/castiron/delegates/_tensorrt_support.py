"""What TensorRT's ONNX parser takes, of the operators that castiron writes.

It follows onnx-tensorrt's `docs/operators.md` and `onnxOpCheckers.cpp`, as of TensorRT 10.15.
"""

from castiron._interop.onnx.writer import ABSENT, Operator
from castiron._ir.graph import Graph, Node, Value
from castiron._ir.sizes import upper
from castiron._support.dtypes import DType

_MOST_AXES = 8
_TOP_K_LIMIT = 3840

_FLOATS = frozenset({DType.float32, DType.float16})
_NUMBERS = _FLOATS | {DType.int32, DType.int64}
_ALL = _NUMBERS | {DType.bool}

# The types of each operator's first input, or of the values that Where chooses from.
_TYPES = {
    kind: types
    for types, kinds in {
        _FLOATS: """Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Clip Conv
            ConvTranspose Cos Cosh CumSum Erf Exp Floor Gelu Gemm GroupNormalization HardSigmoid
            HardSwish InstanceNormalization LayerNormalization LeakyRelu Log LogSoftmax MatMul
            MaxPool QuantizeLinear Reciprocal Resize Round Sigmoid Sin Sinh Softmax Sqrt Tan
            Tanh""",
        _NUMBERS: """Abs Add ArgMax ArgMin Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min
            Mod Mul Neg Pad Pow Range ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu
            ScatterElements Sub TopK""",
        _ALL: """Cast Concat Expand Gather GatherElements Identity Reshape Shape Slice Split Squeeze
            Transpose Where""",
        frozenset({DType.bool}): "And Not Or Xor",
        frozenset({DType.int8}): "DequantizeLinear",
    }.items()
    for kind in kinds.split()
}


def parser_refusal(translated: Graph) -> str | None:
    """Why TensorRT does not take this graph of ONNX's operators, or None if it does."""
    return next(filter(None, map(_refusal, translated.nodes)), None)


def _refusal(node: Node) -> str | None:
    op = node.op
    assert isinstance(op, Operator)
    if op.kind not in _TYPES:
        return f"its ONNX parser has no {op.kind}"
    if (dtype := node.inputs[op.kind == "Where"].dtype) not in _TYPES[op.kind]:
        return f"its {op.kind} takes no {dtype}"
    # It would compute float64 as float32, and has int8 only for quantised values.
    results = {DType.int8} if op.kind == "QuantizeLinear" else _ALL
    for value in node.outputs:
        if value.dtype not in results:
            return f"its {op.kind} gives no {value.dtype}"
    if any(x.rank > _MOST_AXES for x in node.inputs + node.outputs if x is not ABSENT):
        return f"it takes at most {_MOST_AXES} axes"
    return _restriction(op, node.inputs, node.outputs)


def _restriction(op: Operator, inputs: tuple[Value, ...], outputs: tuple[Value, ...]) -> str | None:
    match op.kind:
        case "AveragePool" | "MaxPool" if "dilations" in op.options:
            return "it has no dilated pooling"
        case "MaxPool" if len(outputs) > 1:
            return "its MaxPool gives no indices"
        case "Resize" if op.options.get("antialias"):
            return "its Resize has no antialiasing"
        case "TopK" if upper(outputs[0].shape[op.options["axis"]]) >= _TOP_K_LIMIT:
            return f"its TopK takes fewer than {_TOP_K_LIMIT} elements"
        case "QuantizeLinear" | "DequantizeLinear":
            scale, *zero = (x.data for x in inputs[1:])
            if scale is None or not (scale > 0).all() or any(x is None or x.any() for x in zero):
                return "it quantises only with constant positive scales, and zero points of 0"
            if "block_size" in op.options:
                return "it takes no block-quantised values"
    return None
