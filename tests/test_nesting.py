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
