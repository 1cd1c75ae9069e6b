"""Swaps a library's functions that cannot be traced for ones that can, while a module is exported.

A stand-in gives the same results as its original, or NotImplemented to leave a call to that.
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any, TypeVar
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from castiron._reference.torch_private import asserting_distributions, trusting_causal_hints

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

_STAND_INS: dict[str, Function] = {}


def stands_in_for(name: str) -> Callable[[F], F]:
    """`name` is written as `package.module:Class.method`. It takes the original's arguments."""

    def register(function: F) -> F:
        _STAND_INS[name] = function
        return function

    return register


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """For the libraries that are loaded. A model may have imported a function by name."""
    builtins: dict[Function, Function] = {}
    with contextlib.ExitStack() as stack:
        for name, ours in _STAND_INS.items():
            module, _, path = name.partition(":")
            try:
                theirs = operator.attrgetter(path)(sys.modules[module])
            except (KeyError, AttributeError):  # not loaded, or another release
                continue
            if isinstance(theirs, FunctionType) and not theirs.__closure__:
                stack.enter_context(_with_code_swapped(theirs, ours))
            else:
                builtins[theirs] = _wrapped(theirs, ours)
                stack.enter_context(mock.patch(f"{module}.{path}", builtins[theirs]))
        with _Redirecting(builtins), trusting_causal_hints(), asserting_distributions():
            yield


def _redirect(*args: Any, stand_in: Any, original: Any, **kwargs: Any) -> Any:
    result = stand_in(*args, **kwargs)
    return original(*args, **kwargs) if result is NotImplemented else result


def _wrapped(theirs: Function, ours: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _redirect(*args, stand_in=ours, original=theirs, **kwargs)

    return wrapper


@contextlib.contextmanager
def _with_code_swapped(theirs: FunctionType, ours: Function) -> Iterator[None]:
    original = FunctionType(theirs.__code__, theirs.__globals__, argdefs=theirs.__defaults__)
    original.__kwdefaults__ = theirs.__kwdefaults__
    theirs.__code__ = _redirect.__code__
    theirs.__kwdefaults__ = {"stand_in": ours, "original": original}
    try:
        yield
    finally:
        theirs.__code__, theirs.__kwdefaults__ = original.__code__, original.__kwdefaults__


class _Redirecting(TorchFunctionMode):
    """Catches torch's functions whose code cannot be swapped, under any name.

    Their own names are patched too, since a mode sees a call only after its arguments are parsed,
    and sees none inside a branch or a loop.
    """

    def __init__(self, functions: Mapping[Function, Function]) -> None:
        super().__init__()
        self._functions = functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            func = self._functions.get(func, func)
        return func(*args, **(kwargs or {}))
