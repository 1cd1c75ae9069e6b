"""Runs texts of any lengths without padding: those of one length go through the model together.

A batch of short texts gives its threads little to share, and they would wait for each other after
every step. So where there are enough batches, each thread takes whole ones, on a clone of its own.
"""

import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from castiron._runtime.program import Program, describe
from castiron.llm._embedding.contents import BATCH, SINGLE
from castiron.llm._embedding.tokens import Tokens

_FULL_BATCH = 512  # tokens; more would make no GEMM faster

_Methods = dict[str, Program]


class Batches:
    def __init__(self, program: Program, padding_token: int) -> None:
        self._methods, self._padding_token = _methods(program), padding_token
        described = describe(self._methods[BATCH])
        self._threads = described.threads if program.device == "cpu" else 1
        self._most_texts, self._longest = (x.upper for x in described.method.inputs[0].shape)
        self.width = described.method.outputs[0].shape[-1].upper

    def run(self, texts: Sequence[Tokens]) -> np.ndarray:
        """A row for each."""
        # sentence-transformers pads a text that has no tokens, and pools none of them.
        texts = [x if x.ids else Tokens([self._padding_token], [0], 1) for x in texts]
        results = np.empty((len(texts), self.width), np.float32)

        def size(rows: list[int]) -> int:
            return len(rows) * len(texts[rows[0]].ids)

        def work(methods: _Methods) -> None:
            while rows := _take(waiting):
                fields = zip(*(texts[i] for i in rows), strict=True)
                ids, *others = (np.array(field, np.int64) for field in fields)
                name = BATCH if ids.shape[1] <= self._longest else SINGLE
                results[rows] = methods[name](ids, *others)

        waiting = deque(sorted(self._grouped(texts), key=size, reverse=True))
        if not self._is_even(list(map(size, waiting))):
            work(self._methods)
            return results
        with ThreadPoolExecutor(self._threads - 1) as pool:
            try:
                own, *others = self._clones
                helpers = pool.map(work, others)
                work(own)
            finally:
                waiting.clear()  # after an error or an interrupt, the others stop too
            list(helpers)
        return results

    def _grouped(self, texts: Sequence[Tokens]) -> Iterator[list[int]]:
        by_length = defaultdict(list)
        for i, text in enumerate(texts):
            by_length[len(text.ids)].append(i)
        for length, rows in by_length.items():
            most = min(self._most_texts, _FULL_BATCH // length) if length <= self._longest else 1
            count = -(-len(rows) // most)
            yield from (rows[i::count] for i in range(count))

    def _is_even(self, sizes: list[int]) -> bool:
        """Whether whole batches would keep several threads busy for about as long."""
        return 2 < 2 * self._threads <= len(sizes) and self._threads * max(sizes) <= sum(sizes)

    @functools.cached_property
    def _clones(self) -> list[_Methods]:
        return [_methods(self._methods[BATCH].clone(threads=1)) for _ in range(self._threads)]


def _methods(program: Program) -> _Methods:
    return {name: program.method(name) for name in (BATCH, SINGLE)}


def _take(waiting: deque[list[int]]) -> list[int]:
    """Another thread may take the last between a test and a pop."""
    with contextlib.suppress(IndexError):
        return waiting.popleft()
    return []
