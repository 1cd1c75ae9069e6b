"""Objects that keep their state in C, where it has no path: arrays, iterators, random generators.

Most can be copied, and a change shows in what they would pickle. A generator or a queue cannot, so
a copy of the model has a stand-in, which refuses to be read.
"""

import array
import asyncio
import collections
import copy
import functools
import io
import multiprocessing.queues
import queue
import random
import sys
import types
from collections.abc import Hashable
from pathlib import PurePath
from typing import Any, NoReturn

import numpy as np
import xxhash

from castiron._frontends.torch.side_effects.holders import entries, is_a, is_record
from castiron._support.errors import CompileError

BOUND_IN_C = (types.BuiltinMethodType, types.MethodWrapperType)
KEEP_IT_PLAIN = "Keep that in a tensor or a Python number, or pass the values in as an argument."

_ARRAYS = (bytearray, array.array)
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_QUEUES = (queue.Queue, queue.SimpleQueue, asyncio.Queue, multiprocessing.queues.Queue)
# Many models draw from these for a layer drop, and use the number only in training.
_PROCESS_WIDE = [vars(x)[name].__self__ for x, name in ((random, "random"), (np.random, "rand"))]


class Unreadable(CompileError):
    """The model takes a value from a stand-in."""


class StandIn:
    def __init__(self, kind: str) -> None:
        self._kind = kind

    def put(self, *_: Any, **__: Any) -> None:
        """A queue that is only filled is a log."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.put if name == "put_nowait" else self.__next__

    def __iter__(self) -> "StandIn":
        return self

    def __next__(self, *_: Any, **__: Any) -> NoReturn:
        frame = sys._getframe(1)
        raise Unreadable(
            f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno}: the model reads a "
            f"{self._kind}, which may give something else in each call. {KEEP_IT_PLAIN}"
        )


def is_opaque(item: Any) -> bool:
    if is_a(item, np.ndarray):
        return bool(item.flags.writeable)
    if is_a(item, _RANDOM):
        return all(item is not x for x in _PROCESS_WIDE)
    is_iterator = hasattr(type(item), "__next__") and not (is_a(item, io.IOBase) or is_record(item))
    return is_iterator or is_a(item, (*_ARRAYS, *_QUEUES))


def copy_of(item: Any, memo: dict[int, Any]) -> Any:
    try:
        if not is_a(item, _QUEUES):
            copy.copy(item)  # fails at once, where a deep copy would leave parts in `memo`
            return copy.deepcopy(item, memo)
    except (TypeError, NotImplementedError):
        pass
    return StandIn(type(item).__name__)


def contents_of(item: Any) -> Hashable:
    """Enough to notice a change. None unless it is opaque, or a call that is bound to such."""
    if is_a(item, (*BOUND_IN_C, types.MethodType)):
        return contents_of(item.__self__)
    if is_a(item, functools.partial):
        return tuple(filter(None, map(contents_of, (item.func, *item.args)))) or None
    if not is_opaque(item):
        return None
    if is_a(item, np.ndarray):
        return item.shape, xxhash.xxh3_128_digest(item.tobytes())
    if is_a(item, _ARRAYS):
        return (bytes(item),)
    try:
        return (_pickled(item.__reduce__()[1:]),)
    except (TypeError, NotImplementedError, RuntimeError):
        return None


def _pickled(item: Any) -> Hashable:
    if type(item) in (tuple, list, dict, collections.deque):
        return tuple(map(_pickled, entries(item).values()))
    if type(item) in (int, float, str, bool):
        return repr(item)
    return contents_of(item) or type(item).__name__
