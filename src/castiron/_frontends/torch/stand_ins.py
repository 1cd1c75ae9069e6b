"""Swaps a library's functions that cannot be traced for ones that can, while a module is exported.

A stand-in gives the same results as its original, or NotImplemented to leave a call to that.
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeVar
from unittest import mock

import torch

from castiron._frontends.torch.spectral import with_dynamic_lengths

F = TypeVar("F", bound=Callable[..., Any])

_STAND_INS: dict[str, Callable[..., Any]] = {}


def stands_in_for(name: str) -> Callable[[F], F]:
    """`name` is written as `package.module:Class.method`. It takes the original's arguments."""

    def register(function: F) -> F:
        _STAND_INS[name] = function
        return function

    return register


def _redirect(*args: Any, stand_in: Any, original: Any, **kwargs: Any) -> Any:
    result = stand_in(*args, **kwargs)
    return original(*args, **kwargs) if result is NotImplemented else result


@contextlib.contextmanager
def _swapped(theirs: FunctionType, ours: Callable[..., Any]) -> Iterator[None]:
    """Swaps the function's code, since the model may have imported it by name."""
    original = FunctionType(theirs.__code__, theirs.__globals__, argdefs=theirs.__defaults__)
    original.__kwdefaults__ = theirs.__kwdefaults__
    theirs.__code__ = _redirect.__code__
    theirs.__kwdefaults__ = {"stand_in": ours, "original": original}
    try:
        yield
    finally:
        theirs.__code__, theirs.__kwdefaults__ = original.__code__, original.__kwdefaults__


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """For the libraries that are loaded."""
    unique = torch.unique_consecutive

    def unique_consecutive(input: Any, *args: Any, **kwargs: Any) -> Any:
        """The tracer gets the result's shape wrong for `dim=-1`."""
        given = dict(zip(("return_inverse", "return_counts", "dim"), args, strict=False)) | kwargs
        return unique(input, **given | ({"dim": input.ndim - 1} if given.get("dim") == -1 else {}))

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch, "unique_consecutive", unique_consecutive))
        stack.enter_context(with_dynamic_lengths())
        for name, ours in _STAND_INS.items():
            module, _, path = name.partition(":")
            with contextlib.suppress(KeyError, AttributeError):  # not loaded, or another release
                stack.enter_context(_swapped(operator.attrgetter(path)(sys.modules[module]), ours))
        yield
