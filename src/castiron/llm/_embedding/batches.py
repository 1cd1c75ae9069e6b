"""Runs texts of any lengths without padding: those of one length go through the model together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from castiron._runtime.program import Program, describe
from castiron.llm._embedding.contents import BATCH, SINGLE
from castiron.llm._embedding.tokens import Tokens

_FULL_BATCH = 512  # tokens; more would make no GEMM faster


class Batches:
    def __init__(self, program: Program, padding_token: int) -> None:
        self._program, self._padding_token = program, padding_token
        method = describe(program.method(BATCH)).method
        self._most_texts, self._longest = (dim.upper for dim in method.inputs[0].shape)
        self.width = method.outputs[0].shape[-1].upper

    def run(self, texts: Sequence[Tokens]) -> np.ndarray:
        """A row for each."""
        # sentence-transformers pads a text that has no tokens, and pools none of them.
        texts = [x if x.ids else Tokens([self._padding_token], [0], 1) for x in texts]
        results = np.empty((len(texts), self.width), np.float32)
        for rows in self._groups(texts):
            ids, types, unpooled = (
                np.array(x, np.int64) for x in zip(*(texts[i] for i in rows), strict=True)
            )
            name = BATCH if ids.shape[1] <= self._longest else SINGLE
            results[rows] = self._program.method(name)(ids, types, unpooled)
        return results

    def _groups(self, texts: Sequence[Tokens]) -> Iterator[list[int]]:
        by_length = defaultdict(list)
        for i, text in enumerate(texts):
            by_length[len(text.ids)].append(i)
        for length, rows in sorted(by_length.items(), reverse=True):
            most = min(self._most_texts, _FULL_BATCH // length) if length <= self._longest else 1
            count = -(-len(rows) // most)
            yield from (rows[i::count] for i in range(count))
