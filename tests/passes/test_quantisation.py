"""The passes for low precision: what each rewrites, near misses, and equal results."""

import pytest
import torch

from castiron._interop.onnx.halves import in_half_precision
from castiron._ir import ops
from castiron._ir.attention import Attention
from castiron._ir.graph import TensorType
from castiron._ir.quantised import Dequantize, LowPrecisionLinear, Quantize
from castiron._passes.fuse_kv_casts import fuse_kv_casts
from castiron._passes.fuse_qdq import fuse_qdq
from castiron._passes.propagate_quantisation import propagate_quantisation
from castiron._reference.tensors import to_constant
from castiron._support.dtypes import DType
from passes.graphs import assert_unchanged, built, names, number, random, rewritten, window


def qdq(b, x, zero=0):
    parameters = number(0.03), number(zero)
    return b.add(Dequantize(), b.add(Quantize(DType.uint8, 0, 255), x, *parameters), *parameters)


def test_rounding_moves_back_through_pools_and_concats_and_replaces_a_relu():
    def body(b, x, y):
        joined = b.concat([b.apply("relu", x), y], 1)
        return qdq(b, b.add(ops.MaxPool(window(2, 2)), joined))

    after = rewritten(propagate_quantisation, built(body, (1, 2, 4, 4), (1, 3, 4, 4)))
    assert names(after) == ["quantize", "quantize", "concat", "max_pool", "dequantize"]


@pytest.mark.parametrize(
    "body",
    [
        lambda b, x: qdq(b, b.add(ops.AvgPool(window(2, 2), (0, 0), None), x)),
        lambda b, x: qdq(b, b.add(ops.Resize((8, 8), "linear", False, None), x)),
        lambda b, x: qdq(b, b.apply("relu", x), zero=9),
    ],
    ids=["average", "interpolation", "relu that matters"],
)
def test_rounding_stays_behind_arithmetic(body):
    assert_unchanged(propagate_quantisation, built(body, (1, 2, 4, 4)))


def quantised_linear(scales, zero=0):
    def body(b, x):
        whole = to_constant(torch.randint(-127, 128, (6, 8), dtype=torch.int8))
        weight = b.add(Dequantize(), whole, to_constant(torch.rand(scales) / 99), number(zero))
        return b.add(ops.Linear(), qdq(b, x, zero=70), weight, random(6))

    return built(body, (3, 8))


def test_a_layer_between_dequantizes_multiplies_the_integers():
    after = rewritten(fuse_qdq, quantised_linear((6, 1)), tolerance=1e-5)
    assert names(after) == ["quantize", "linear"]
    assert after.nodes[-1].op == LowPrecisionLinear(zero_point=70)
    assert [x.dtype for x in after.nodes[-1].inputs[:2]] == [DType.uint8, DType.int8]


@pytest.mark.parametrize(("scales", "zero"), [((1, 8), 0), ((6, 1), 3)])
def test_scales_by_input_or_a_weights_zero_point_keep_the_layer_in_float32(scales, zero):
    after = rewritten(fuse_qdq, quantised_linear(scales, zero))
    assert names(after) == ["quantize", "dequantize", "linear"]
    assert after.nodes[-1].op == ops.Linear()
    assert after.nodes[-1].inputs[1].data.dtype == "float32"


def attention_over(keys, values):
    def body(b, q, *cache):
        return b.add(Attention(0.5, False, False), q, *(b.cast(x, DType.float32) for x in cache))

    return built(body, (2, 1, 4), TensorType(keys, (2, 5, 4)), TensorType(values, (2, 5, 4)))


def test_attention_reads_a_float16_cache_itself():
    after = rewritten(fuse_kv_casts, attention_over(DType.float16, DType.float16))
    assert names(after) == ["attention"]
    assert after.nodes[0].inputs == after.inputs


@pytest.mark.parametrize("values", [DType.float32, DType.bfloat16])
def test_a_cache_of_other_types_is_still_cast(values):
    assert_unchanged(fuse_kv_casts, attention_over(DType.float16, values))


@pytest.mark.parametrize(("pool", "dtype"), [(ops.MaxPool, "float16"), (ops.ArgmaxPool, "float32")])
def test_a_pool_follows_its_layer_into_float16_unless_it_gives_indices(pool, dtype):
    def body(b, x):
        return b.add(pool(window(2, 2)), b.add(ops.Conv(window(1), 1), x, random(2, 2, 1, 1)))

    after = in_half_precision(built(body, (1, 2, 4, 4)))
    (node,) = (node for node in after.nodes if isinstance(node.op, pool))
    assert node.inputs[0].dtype.name == dtype
