"""The cache of a model that encodes its prompt, and writes a new text that attends to it."""

import numpy as np

from castiron._runtime.batch import Call
from castiron._runtime.program import Program
from castiron.llm._cache import Cache
from castiron.llm._contents import Contents


class EncodedCache(Cache):
    """It holds the keys of one prompt, and the decoder's text, which starts with its own token."""

    def __init__(self, program: Program, contents: Contents) -> None:
        self._encode, self._decode = program.method("encode"), program.method("decode")
        self._decode_beams = program.method("decode_beams")
        self._contents, self._furthest = contents, 0
        self._prompt = np.empty(0, np.int64)
        self.held = []

    def shared(self, prompt: list[int]) -> int:
        """Each token of a prompt sees all the others."""
        return 0

    def start(self, prompt: list[int]) -> int:
        self._prompt, self.held = np.array(prompt, np.int64), []
        return 0

    def prefill(self, text: list[int]) -> tuple[Call, list[int]]:
        token = text[len(self.held)]
        return self.decode(token) if self.held else (self._encode, (self._prompt,)), [token]

    def decode(self, token: int) -> Call:
        rows = np.arange(len(self.held) + 1, dtype=np.int64)[None]
        return self._decode, (np.array([token], np.int64), rows, self._prompt)

    def decode_beams(self, tokens: list[int], rows: list[list[int]]) -> Call:
        arrays = (np.array(each, np.int64) for each in (tokens, rows))
        return self._decode_beams, (*arrays, self._prompt)
