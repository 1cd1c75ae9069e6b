"""Checks many operators in one compile, since a compile costs far more than an operator."""

import math

import torch
from checking import Function, assert_same, eager

import castiron
from castiron._runtime.program import poison

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 2.5, 3.0, -3.0, math.inf, -math.inf, math.nan]


def compiled(functions, *args, **options):
    model = Function(lambda *xs: {name: function(*xs) for name, function in functions.items()})
    program = castiron.compile(model, args, verify=False, **options)
    poison(program)
    return model, program


def check_all(functions, *args, **options):
    """`functions` are by name, and each takes all of `args`."""
    model, program = compiled(functions, *args, **options)
    got, want = program(*(x.clone() for x in args)), eager(model, *args)
    complaints = []
    for name in functions:
        try:
            assert_same(got[name], want[name])
        except AssertionError as failure:
            complaints.append(f"{name}: {failure}")
    assert not complaints, "\n".join(complaints)
    return program


def named(namespace, names, operands=1):
    """Functions of `namespace` that take the first few arguments."""
    return {
        name: lambda *xs, name=name: getattr(namespace, name)(*xs[:operands])
        for name in names.split()
    }


def all_pairs(values, dtype):
    return tuple(
        x.clone() for x in torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T
    )
