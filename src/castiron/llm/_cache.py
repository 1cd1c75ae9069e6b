"""Runs a language model's methods, and remembers which tokens its cache holds."""

import threading

import numpy as np

from castiron._runtime.program import Program, describe


class CachedModel:
    def __init__(self, program: Program) -> None:
        self._prefill, self._decode = program.method("prefill"), program.method("decode")
        method = describe(self._prefill).method
        self._chunk = method.inputs[0].shape[0].upper
        self.vocabulary: int = method.outputs[0].shape[0].upper
        self._held: list[int] = []
        self._lock = threading.Lock()

    def logits_after(self, tokens: list[int]) -> np.ndarray:
        """Reads only the tokens from the first that the cache does not hold."""
        with self._lock:
            del self._held[_shared_length(self._held, tokens[:-1]) :]
            for start in range(len(self._held), len(tokens), self._chunk):
                chunk = tokens[start : start + self._chunk]
                method = self._decode if len(chunk) == 1 else self._prefill
                logits: np.ndarray = method(np.array(chunk, np.int64), start)
                self._held += chunk
            return logits


def _shared_length(first: list[int], second: list[int]) -> int:
    most = min(len(first), len(second))
    return (
        most if first == second else next((i for i in range(most) if first[i] != second[i]), most)
    )
