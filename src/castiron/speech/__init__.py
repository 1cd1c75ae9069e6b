"""Speech to text, with Whisper or a CTC model from `castiron.compile`. It imports no torch."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from castiron._format.reader import read_attachments
from castiron._runtime.program import Program
from castiron._runtime.program import load as load_program
from castiron._support.errors import LoadError
from castiron._support.hub import SPEECH
from castiron.speech._audio import MAX_SECONDS, Audio, read_audio
from castiron.speech._contents import CtcContents, read_contents
from castiron.speech._ctc import Ctc
from castiron.speech._options import Options
from castiron.speech._transcript import Segment, Transcript, Word
from castiron.speech._whisper import Whisper

__all__ = [
    "Segment",
    "Segments",
    "SpeechModel",
    "Transcript",
    "Word",
    "holds_speech_model",
    "load",
]


class Segments(Iterator[Segment]):
    """A recording's segments. The model goes on only when the next is asked for."""

    def __init__(
        self,
        language: str | None,
        duration: float,
        coming: Iterator[Segment],
        text_of: Callable[[Sequence[int]], str],
    ) -> None:
        self.language, self.duration = language, duration
        self._coming, self._text_of, self._read = coming, text_of, list[Segment]()

    def __next__(self) -> Segment:
        self._read.append(segment := next(self._coming))
        return segment

    def transcript(self) -> Transcript:
        """Runs to the end, and gives all of it."""
        self._read += self._coming
        text = self._text_of([token for segment in self._read for token in segment.tokens])
        return Transcript(text.strip(), self.language, self.duration, tuple(self._read))


class SpeechModel:
    """It shares `program`'s code and weights. Calls from several threads take turns."""

    def __init__(self, program: Program) -> None:
        contents = read_contents(read_attachments(program._loaded.file))
        self.sampling_rate = contents.sampling_rate
        self._decoder = (
            Ctc(program.clone(), contents)
            if isinstance(contents, CtcContents)
            else Whisper(program.clone(), contents)
        )

    @property
    def languages(self) -> tuple[str, ...]:
        """Their codes. It is empty for a model that has only one."""
        return self._decoder.languages

    def transcribe(self, audio: Audio, **options: Any) -> Transcript:
        """All of the text at once. The options are those of `stream`."""
        return self.stream(audio, **options).transcript()

    def stream(
        self,
        audio: Audio,
        *,
        sampling_rate: int | None = None,
        max_seconds: float = MAX_SECONDS,
        language: str | None = None,
        task: str | None = None,
        timestamps: bool | None = None,
        prompt: str | None = None,
        temperature: float | Sequence[float] | None = None,
        seed: int | None = None,
        max_tokens: int | None = None,
        **settings: Any,
    ) -> Segments:
        """Reads `audio`: a path, a file's bytes, an open file, or an array at `sampling_rate`.

        Audio longer than `max_seconds` is refused. The other options are Whisper's. It detects the
        `language` unless given one, and with the `task` "translate" it writes English. With
        `timestamps`, or more than a window of audio, it parts the text into timed segments. The
        `prompt` is text that seems to come before. It is greedy unless given a `temperature`; of
        several, it takes the first whose text meets the thresholds among `settings`, which
        override generation_config.json. `max_tokens` is for each window.
        """
        options = Options(
            language, task, prompt, temperature, timestamps, seed, max_tokens, settings
        )
        listen = self._decoder.prepare(options)
        samples = read_audio(audio, self.sampling_rate, sampling_rate, max_seconds)
        heard, segments = listen(samples)
        return Segments(heard, len(samples) / self.sampling_rate, segments, self._decoder.text)


def holds_speech_model(program: Program) -> bool:
    return SPEECH in read_attachments(program._loaded.file)


def load(path: str | os.PathLike[str], threads: int | None = None, **options: Any) -> SpeechModel:
    """Opens a speech model's `.iron` file. The arguments are those of `castiron.load`."""
    program = load_program(path, threads, **options)
    try:
        return SpeechModel(program)
    except LoadError as error:
        raise LoadError(f"{os.fsdecode(path)}: {error}") from None
