"""What a call accepts and returns."""

import dataclasses
import re

import numpy as np
import pytest
import torch

import castiron
from castiron._format.bundle import Parameter
from castiron._runtime.program import from_bundle
from castiron._support.dtypes import DType

from . import sample
from .sample import AFFINE_OF_X, X, port

A, B, C = (np.full(2, value, np.float32) for value in (1, 2, 3))


@pytest.fixture
def nested(tmp_path):
    """forward(pair, extra, count, *, mode), after a trip through a file."""
    ports = [port(name, "float32", 2) for name in ("pair.0", "pair.1", "extra.mask")]
    extra = {"dict": [["mask", {"tensor": 2}], ["gain", {"fixed": 2.0}]]}
    parameters = [
        Parameter("pair", {"list": [{"tensor": 0}, {"tensor": 1}]}, True),
        Parameter("extra", extra, True),
        Parameter("count", {"scalar": 3}, True),
        Parameter("mode", {"fixed": "fast"}, False),
    ]
    inner = {"dict": [["boxes", {"list": [{"tensor": 1}, {"fixed": None}]}], [7, {"tensor": 2}]]}
    result = {"tuple": [{"tensor": 0}, inner, {"scalar": 3}]}
    bundle = sample.copying([*ports, port("count", "int32")], parameters, result)
    from_bundle(bundle).save(tmp_path / "nested.iron")
    return castiron.load(tmp_path / "nested.iron", threads=1)


def good_arguments():
    return {"pair": [A, B], "extra": {"gain": 2.0, "mask": C}, "count": 5, "mode": "fast"}


def raises(message):
    return pytest.raises(castiron.InputError, match=re.escape(message))


def test_arguments_and_results_keep_their_nesting(nested):
    @dataclasses.dataclass
    class Extra:
        mask: np.ndarray
        gain: float
        unused: None = None

    for result in (
        nested(**good_arguments()),
        nested((A, B), Extra(C, np.float32(2)), np.int64(5), mode="fast"),
    ):
        np.testing.assert_equal(result, (A, {"boxes": [B, None], 7: C}, 5))
        assert [type(each) for each in (result, result[1]["boxes"], result[2])] == [
            tuple,
            list,
            int,
        ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pair": [A]}, "input 'pair' needs a list of 2, got list of 1"),
        ({"pair": A}, "input 'pair' needs a list of 2, got ndarray"),
        (
            {"pair": [A, [2.0, 2.0]]},
            "input 'pair.1' needs a NumPy array or torch tensor of float32",
        ),
        ({"extra": {"mask": C}}, "needs a dict with keys ['mask', 'gain'], got keys ['mask']"),
        ({"extra": {"mask": C, "gain": 2}}, "'extra.gain' was fixed to 2.0 at compile time, got 2"),
        ({"mode": "slow"}, "input 'mode' was fixed to 'fast' at compile time, got 'slow'"),
        ({"mode": A}, "input 'mode' was fixed to 'fast' at compile time, got array("),
        ({"count": 1.5}, "input 'count' needs a Python number that fits int32, got 1.5"),
        ({"count": 2**31}, "fits int32, got 2147483648"),
        (
            {"self": 1},
            "forward(pair, extra, count, *, mode) was not compiled with an argument 'self'",
        ),
    ],
)
def test_a_wrong_argument_is_named(nested, change, message):
    with raises(message):
        nested(**good_arguments() | change)


def test_a_wrong_count_is_named(nested, program):
    with raises("takes 3 by position, got 4"):
        nested(*good_arguments().values())
    with raises("got argument 'pair' twice"):
        nested([A, B], **good_arguments())
    with raises("affine(x) is missing 'x'"):
        program()
    with raises("there is no method 'decode'; the program has affine, gather,"):
        program.method("decode")


@pytest.mark.parametrize(
    ("fixed", "different"), [(None, 0), (True, 1), (1, True), (0.0, -0.0), (float("nan"), 0.0)]
)
def test_a_fixed_value_must_be_the_same(fixed, different):
    program = from_bundle(sample.copying([], [Parameter("flag", {"fixed": fixed}, True)]))
    assert program(fixed) == ()
    with raises("input 'flag' was fixed to"):
        program(different)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X.astype(np.float64), "input 'x' needs dtype float32, got float64"),
        (torch.zeros(8, 16, dtype=torch.int32), "input 'x' needs dtype float32, got int32"),
        (X.T, "input 'x' needs shape [8, 16], got [16, 8]"),
        (X[None], "input 'x' needs shape [8, 16], got [1, 8, 16]"),
        (torch.empty(8, 16, device="meta"), "needs a tensor on the CPU, got one on meta"),
        (torch.zeros(8, 16).to_sparse(), "input 'x' needs a plain, dense tensor"),
        (None, "float32 [8, 16], got NoneType"),
    ],
)
def test_a_wrong_tensor_is_named(program, x, message):
    with raises(message):
        program(x)


def unaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


LAYOUTS = {
    "dense": np.copy,
    "column-major": lambda array: array.copy(order="F"),
    "reversed": lambda array: array[::-1].copy()[::-1],
    "strided": lambda array: array.repeat(2, axis=-1)[..., ::2],
    "big-endian": lambda array: array.astype(">f4"),
    "unaligned": unaligned,
    "torch": torch.tensor,
    "strided torch": lambda array: torch.tensor(array.repeat(2, axis=-1))[..., ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_and_written_back(program, layout):
    assert program(LAYOUTS[layout](X)).tolist() == AFFINE_OF_X.tolist()
    x = LAYOUTS[layout](np.array([1, 2, 3, 4], np.float32))
    assert program.method("accumulate")(x).tolist() == [11, 22, 3, 4]
    assert x.tolist() == [2, 4, 6, 8]


def test_read_only_and_broadcast_inputs_are_read(program):
    np.testing.assert_array_equal(program(np.broadcast_to(X, X.shape)), AFFINE_OF_X)
    np.testing.assert_array_equal(program(np.broadcast_to(X[0], X.shape))[7], AFFINE_OF_X[0])


def test_an_input_that_cannot_be_written_is_refused(program):
    with raises("the model writes to input 'x', so it must be writable"):
        program.method("accumulate")(np.frombuffer(bytes(16), np.float32))
    with raises("must not be expanded or broadcast"):
        program.method("accumulate")(torch.zeros(1).expand(4))
    both = np.full(3, -1)
    with raises("input 'started', so it must not share memory with input 'after'"):
        program.method("trace")(both, both)


def test_autograd_notices_a_write(program):
    x, weight = torch.ones(4), torch.ones(4, requires_grad=True)
    loss = (x * weight).sum()
    program.method("accumulate")(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        x = torch.ones(4)
        program.method("accumulate")(x)
    assert x.tolist() == [2] * 4


def test_torch_in_gives_torch_out(program):
    y = program(torch.tensor(X, requires_grad=True))
    assert torch.equal(y, torch.tensor(AFFINE_OF_X))
    assert type(program(X)) is np.ndarray


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("dtype", DType)
def test_every_type_travels(dtype, shape):
    program = from_bundle(sample.copying([port("x", dtype.name, *shape)]), threads=1)
    values = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape)
    array = values.astype(dtype.numpy)
    np.testing.assert_array_equal(program(array), array, strict=True)
    np.testing.assert_array_equal(program(array[()]), array, strict=True)
    tensor = torch.tensor(values).to(getattr(torch, dtype.name))
    torch.testing.assert_close(program(tensor), tensor, rtol=0, atol=0)


def test_results_outlive_the_next_call(program):
    first = program(X)
    program(X + 1)
    np.testing.assert_array_equal(first, AFFINE_OF_X)
