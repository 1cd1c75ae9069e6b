"""One stream's cache: a clone of the program, and the tokens that its state holds."""

import numpy as np

from castiron._runtime.batch import Call
from castiron._runtime.program import Program
from castiron.llm._contents import Contents


class Cache:
    """It runs nothing itself. It gives the calls, so that those of all streams can be one batch."""

    def __init__(self, program: Program, contents: Contents) -> None:
        self._prefill, self._decode = program.method("prefill"), program.method("decode")
        self._chunk = self._prefill._method.inputs[0].shape[0].upper
        self._contents = contents
        self.held: list[int] = []
        self._furthest = 0  # that any call has read, since one began at the start

    def shared(self, prompt: list[int]) -> int:
        """How many tokens it need not read. The last is always read, for its logits."""
        pairs = zip(self.held, prompt[:-1], strict=False)
        most = min(len(self.held), len(prompt) - 1)
        length = next((place for place, (x, y) in enumerate(pairs) if x != y), most)
        return length if self._contents.resumable(length, self._furthest) else 0

    def start(self, prompt: list[int]) -> int:
        """A stream takes it. Returns how many tokens of the prompt it has kept."""
        del self.held[self.shared(prompt) :]
        return len(self.held)

    def prefill(self, text: list[int]) -> tuple[Call, list[int]]:
        """The next call towards holding all of `text`, and the tokens that it adds."""
        chunk = text[len(self.held) : len(self.held) + self._chunk]
        return (self._prefill, (np.array(chunk, np.int64), len(self.held))), chunk

    def decode(self, token: int) -> Call:
        return self._decode, (np.array([token], np.int64), len(self.held))

    def add(self, tokens: list[int]) -> None:
        """After the call that read them."""
        self._furthest = max(self._furthest if self.held else 0, len(self.held) + len(tokens))
        self.held += tokens

    def recover(self, text: list[int]) -> None:
        """After a call that may not have ended, it keeps what it safely can of `text`."""
        is_spoilt = self._contents.rewind is not None
        del self.held[0 if is_spoilt else len(text) - 1 :]
