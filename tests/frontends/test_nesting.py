"""Containers and examples that are not the usual tuples, lists and string-keyed dicts."""

import collections
import dataclasses
import enum
import pickle

import numpy as np
import pytest
import torch
from checking import Function, check

import castiron

X = torch.arange(3.0)
Pair = collections.namedtuple("Pair", "boxes scores")


@dataclasses.dataclass
class Found:
    boxes: torch.Tensor
    more: object


class Level(enum.IntEnum):
    high = 3


def test_dict_keys_keep_their_types():
    check(lambda d: {("disp", 0): d[0.5] + 1, ("disp", 1): d[1, 2] * 2}, {0.5: X, (1, 2): X + 5})


def test_keys_that_a_file_cannot_hold_or_tell_apart_are_refused():
    with pytest.raises(castiron.CompileError, match="has the key b'a'"):
        castiron.compile(Function(lambda x: {b"a": x + 1}), (X,))
    with pytest.raises(castiron.CompileError, match=r"both be named 'a\.b'"):
        castiron.compile(Function(lambda x: {"a.b": x + 1, "a": {"b": x + 2}}), (X,))


def test_a_named_tuple_keeps_its_fields():
    model, given = Function(lambda p: Pair(p.boxes + 1, p.scores * 2)), Pair(X, X + 1)
    result = pickle.loads(pickle.dumps(castiron.compile(model, (given,))(given)))
    assert (result.boxes.tolist(), result[1].tolist()) == ([1, 2, 3], [2, 4, 6])
    assert castiron.compile(model, (given,), outputs=["scores"])(given).tolist() == [2, 4, 6]


def test_a_plain_dataclass_comes_back_as_a_dict():
    model = Function(lambda x: [Found(x + 1, Found(x * 2, None))])
    (result,) = castiron.compile(model, (X,))(X)
    assert result["boxes"].tolist() == [1, 2, 3]
    assert (result["more"]["boxes"].tolist(), result["more"]["more"]) == ([0, 2, 4], None)
    assert isinstance(model(X)[0], Found)


def test_examples_may_be_numpy_of_any_byte_order_and_enums():
    args = (X.numpy().astype(">f4"), np.float32(2), Level.high)
    program = castiron.compile(Function(lambda x, gain, level: x * gain + int(level)), args)
    assert program(*args).tolist() == [3, 5, 7]
    with pytest.raises(castiron.CompileError, match="array of <U1"):
        castiron.compile(Function(lambda x: x), (np.array(["a"]),))


def test_an_example_for_an_exported_program_is_matched_by_key_or_by_order():
    model = Function(lambda d, gain: (d["a"] - d["b"]) * gain)
    exported = torch.export.export(model, ({"a": X, "b": X + 1}, 2))
    for example in [({"b": X, "a": X * 3}, 2), (X * 3, X)]:
        assert castiron.compile(exported, example)({"a": X, "b": -X}, 2).tolist() == [0, 4, 8]
    with pytest.raises(castiron.CompileError, match="not the program's arguments"):
        castiron.compile(exported, (X,))
    with pytest.raises(castiron.CompileError, match=r"is float32\[2\], but .* float32\[3\]"):
        castiron.compile(exported, (X, X[:2]))
    with pytest.raises(castiron.CompileError, match="Give the ExportedProgram itself"):
        castiron.compile(exported.module(), ({"a": X, "b": X}, 2))


def test_one_tensor_as_two_examples_does_not_merge_the_arguments():
    model = Function(lambda a, b: a - 2 * b)
    assert castiron.compile(model, (X, X))(X, X * 0).tolist() == [0, 1, 2]
    with pytest.raises(castiron.CompileError, match="separate tensors"):
        castiron.compile(torch.export.export(model, (X, X)))
