"""Assignments to part of a temporary give PyTorch's answers, with or without a second trace."""

import pytest
import torch
from checking import Function, assert_same, check, eager
from torch.export import Dim, ExportedProgram

import castiron


def strided_in_turn(x):
    y = x.clone()
    y[:, 2::3] = y[:, 2::3].sigmoid()
    before = y + 1
    y[:, 0::3] = y[:, 1::3] * 2
    return y, before


def nested_and_broadcast(x):
    y = x * 2
    y[-1, 1:-1] = x[0, :1].long()
    y[1:, 2] = y[:1, 3]
    return y.relu_()


def through_an_earlier_view(x):
    y = x * 2
    turned = y.T[1:]
    y[:2] = x[1:]
    return turned + 0


def into_a_view(x):
    y = x * 2
    y.T[:2] = x.T[1:3]
    return y


def into_a_slice_that_is_kept(x):
    y = x * 2
    part = y[1:]
    part[:, :2] = x[:2, 2:4]
    y[2] = x[0]
    return part + 0, y


def into_the_input(x):
    x[0] = x[1] * 2
    return x + 1


@pytest.fixture
def traces(monkeypatch):
    calls, trace = [], ExportedProgram.run_decompositions
    monkeypatch.setattr(
        ExportedProgram, "run_decompositions", lambda *args: calls.append(args) or trace(*args)
    )
    return calls


@pytest.mark.parametrize("function", [strided_in_turn, nested_and_broadcast])
def test_an_assignment_to_a_temporary_needs_no_second_trace(function, traces):
    check(function, torch.randn(3, 6) * 4)
    assert not traces


@pytest.mark.parametrize(
    "function", [through_an_earlier_view, into_a_view, into_a_slice_that_is_kept, into_the_input]
)
def test_an_assignment_is_seen_by_every_other_name(function, traces):
    check(function, torch.randn(3, 6))
    assert traces


def test_the_exported_program_is_left_as_it_was_and_keeps_its_dynamic_sizes():
    model, sizes = Function(strided_in_turn), (({0: Dim("rows", max=8)},),)
    exported = torch.export.export(model, (torch.randn(3, 6),), dynamic_shapes=sizes)
    before = str(exported.graph)
    program, x = castiron.compile(exported), torch.randn(5, 6)
    assert_same(program(x), eager(model, x))
    assert str(exported.graph) == before
