"""Greedy decoding of a CTC model, in overlapping clips as transformers' pipeline does it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from castiron._runtime.program import Program
from castiron._support.errors import InputError, RunError
from castiron.llm._text import tidied
from castiron.speech._contents import CtcContents
from castiron.speech._options import Options
from castiron.speech._transcript import Segment, Word

_OVERLAP = 1 / 6  # of a clip, at each end
_PAUSE, _LONGEST_SEGMENT = 0.5, 8.0  # seconds

_Spoken = tuple[Word, list[int]]  # with its tokens, and the spaces before it


class Ctc:
    languages: tuple[str, ...] = ()

    def __init__(self, program: Program, contents: CtcContents) -> None:
        self._program, self._contents = program, contents
        (self._clip,) = program._method.inputs[0].shape

    def prepare(self, options: Options) -> Callable[[np.ndarray], tuple[None, Iterator[Segment]]]:
        """Checks the options. The language is only a hint, and there are always timestamps."""
        asked = {"prompt": options.prompt, "temperature": options.temperature, **options.settings}
        asked["max_tokens"] = options.max_tokens
        asked["task"] = options.task != "transcribe" and options.task
        if name := next((name for name, value in asked.items() if value), None):
            raise InputError(f"a CTC model only writes down what it hears, and takes no {name}")
        return lambda samples: (None, self._segments(self._words(self._frames(samples))))

    def text(self, tokens: Sequence[int]) -> str:
        return spelled(self._contents, tokens)

    def _frames(self, samples: np.ndarray) -> Iterator[int]:
        """Each one's likeliest token. Of an overlap, the half that has more context counts."""
        hop = self._contents.hop
        clip = self._clip.upper // hop * hop
        overlap = round(self._clip.upper * _OVERLAP / hop) * hop
        for start in range(0, len(samples), clip - 2 * overlap):
            piece, is_last = samples[start : start + clip], start + clip >= len(samples)
            logits = self._program(np.pad(piece, (0, max(self._clip.lower - len(piece), 0))))
            if not np.isfinite(logits).all():
                raise RunError("the model gave logits that are not finite")
            count = round(len(piece) / hop)
            margin = round(overlap / len(piece) * count)
            yield from logits[margin * bool(start) : None if is_last else count - margin].argmax(1)
            if is_last:
                return

    def _words(self, frames: Iterable[int]) -> Iterator[_Spoken]:
        pieces, period = self._contents.pieces, self._contents.hop / self._contents.sampling_rate
        word, tokens, end = None, list[int](), 0
        for token, run in itertools.groupby(map(int, frames)):
            start, end = end, end + len(list(run))
            if word and pieces[token].startswith(" "):
                yield word, tokens
                word, tokens = None, []
            tokens += [token] if pieces[token] else []
            if letters := pieces[token].strip():
                word = word or Word(round(start * period, 3), 0, "")
                word = Word(word.start, round(end * period, 3), word.text + letters)
        if word:
            yield word, tokens

    def _segments(self, spoken: Iterable[_Spoken]) -> Iterator[Segment]:
        """A pause ends one, and so does the length that suits a subtitle."""
        words, tokens = list[Word](), list[int]()

        def segment() -> Segment:
            text = self.text(tokens)
            return Segment(words[0].start, words[-1].end, text, tuple(tokens), tuple(words))

        for word, own in spoken:
            is_long = words and word.end - words[0].start > _LONGEST_SEGMENT
            if is_long or (words and word.start - words[-1].end >= _PAUSE):
                yield segment()
                words, tokens = [], []
            words.append(word)
            tokens += own
        if words:
            yield segment()


def spelled(contents: CtcContents, tokens: Iterable[int]) -> str:
    """`tokens` are without the repeats of frames."""
    text = "".join(contents.pieces[token] for token in tokens).strip()
    return "".join(tidied([text])) if contents.tidies_spaces else text
