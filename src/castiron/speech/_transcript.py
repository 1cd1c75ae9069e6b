"""What was said and when, and its subtitles."""

import html
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Word(NamedTuple):
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Segment:
    """Times are seconds. A CTC model gives `words`, and Whisper the figures of its window."""

    start: float
    end: float
    text: str
    tokens: tuple[int, ...]
    words: tuple[Word, ...] = ()
    temperature: float | None = None
    avg_logprob: float | None = None
    compression_ratio: float | None = None
    no_speech_prob: float | None = None


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str | None  # its code, if the model tells languages apart
    duration: float
    segments: tuple[Segment, ...]

    def __str__(self) -> str:
        return self.text

    def to_srt(self) -> str:
        cues = enumerate(self._cues(","), 1)
        return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in cues)

    def to_vtt(self) -> str:
        cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in self._cues("."))
        return "".join(["WEBVTT\n\n", *cues])

    def _cues(self, point: str) -> Iterator[tuple[str, str]]:
        """An empty line would end a cue, and an arrow would begin one."""
        for segment in self.segments:
            if text := " ".join(segment.text.split()):
                while "-->" in text:
                    text = text.replace("-->", "->")
                yield span(segment, point), text


def span(segment: Segment, point: str = ".") -> str:
    """As in `00:01:02.500 --> 00:01:04.000`."""

    def clock(seconds: float) -> str:
        minutes, millis = divmod(round(1000 * seconds), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{millis // 1000:02}{point}{millis % 1000:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
