"""Whisper's way through a recording, a window at a time, as transformers' `generate` takes it."""

import itertools
import math
import numbers
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from castiron._runtime.program import Program
from castiron._support.distribution import require
from castiron._support.errors import InputError, LoadError
from castiron.llm._processors import Processors
from castiron.llm._sampling import Sampler, log_sum_exp
from castiron.llm._settings import NAMES, Settings, check_count, resolve
from castiron.llm._text import check_encoding, open_tokenizer
from castiron.speech._contents import WhisperContents
from castiron.speech._options import Options
from castiron.speech._protocol import Protocol
from castiron.speech._transcript import Segment
from castiron.speech._windows import Windows

_THRESHOLDS = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold")
_NOT_FOR_SPEECH = ("stop_strings", "max_time", "do_sample", "eos_token_id")
_OFFERED = NAMES.difference(_NOT_FOR_SPEECH) | {*_THRESHOLDS, "condition_on_prev_tokens"}
_TOO_HOT_TO_FOLLOW = 0.5  # text from this temperature is not shown to the next window


@dataclass(frozen=True)
class _Plan:
    """One call's options, checked."""

    opening: Sequence[int | None]
    prompt: list[int]
    timestamps: bool
    conditions: bool  # whether a window sees the text before it
    attempts: Sequence[tuple[Settings, Sampler]]  # one for each temperature
    most_compression: float
    least_logprob: float
    most_no_speech: float


class Whisper:
    def __init__(self, program: Program, contents: WhisperContents) -> None:
        require("Transcribing", "speech", "tokenizers", error=LoadError)
        self._tokenizer = open_tokenizer(contents.tokenizer)
        names = ("features", "encode", "prefill", "decode")
        self._features, self._encode, self._prefill, self._decode = map(program.method, names)
        self._chunk = self._prefill._method.inputs[0].shape[0].upper
        self._vocabulary = self._decode._method.outputs[0].shape[0].upper
        self._contents, self._protocol = contents, Protocol(contents, self._vocabulary)
        usual = self._tokenizer.token_to_id("<|startofprev|>")
        marker = contents.protocol.get("prev_sot_token_id", usual)
        self._earlier: list[int] = [] if marker is None else [marker]  # it precedes earlier text
        self._most_earlier = contents.context // 2 - 1
        self.languages = self._protocol.languages
        self._lock = threading.Lock()  # for the cache
        self._heard: tuple[np.ndarray, np.ndarray] | None = None  # its features, and their logits

    def prepare(
        self, options: Options
    ) -> Callable[[np.ndarray], tuple[str | None, Iterator[Segment]]]:
        """Checks the options. The result takes samples, and gives their language and segments."""
        plan = self._plan(options)

        def listen(samples: np.ndarray) -> tuple[str | None, Iterator[Segment]]:
            opening = [token for token in plan.opening if token is not None]
            if not len(samples):
                return self._protocol.language_in(opening), iter(())
            windows = Windows(samples, self._contents.framing, self._features)
            if None in plan.opening:
                with self._lock:
                    opening.insert(0, self._protocol.likeliest_language(self._hear(windows.at(0))))
            seconds = len(samples) / self._contents.sampling_rate
            segments = self._segments(windows, seconds, opening, plan)
            return self._protocol.language_in(opening), segments

        return listen

    def text(self, tokens: Sequence[int]) -> str:
        words = [token for token in tokens if token < self._protocol.first_timestamp]
        return str(self._tokenizer.decode(words))

    def _plan(self, options: Options) -> _Plan:
        given, own = dict(options.settings), self._contents.protocol

        def taken(name: str) -> Any:
            return given.pop(name, own.get(name))

        check_count("max_tokens", options.max_tokens)
        if options.max_tokens is not None:
            given["max_new_tokens"] = options.max_tokens
        limits = {name: taken(name) for name in _THRESHOLDS}
        for name, limit in limits.items():
            if not isinstance(limit, numbers.Real | None):
                raise InputError(f"{name} must be None or a number, got {limit!r}")
        if unfit := [name for name in _NOT_FOR_SPEECH if name in given]:
            raise InputError(f"{unfit[0]} is not a setting for transcribing")
        if given.pop("num_beams", None) not in (None, 1):
            raise InputError("castiron transcribes with one beam, so num_beams must be 1")
        conditions, usual = taken("condition_on_prev_tokens"), taken("return_timestamps")
        timestamps = usual if options.timestamps is None else options.timestamps
        if timestamps == "word":
            raise InputError("only a CTC model gives the times of words. Whisper times segments")
        for name, switch in (("timestamps", timestamps), ("condition_on_prev_tokens", conditions)):
            if switch not in (None, True, False):
                raise InputError(f"{name} must be true or false, got {switch!r}")
        if timestamps and not self._protocol.has_timestamps:
            raise InputError("the model's generation config gives it no tokens for timestamps")
        heats = options.temperature
        attempts = []
        for heat in heats if isinstance(heats, list | tuple) and heats else [heats]:
            sampling = {"temperature": heat, "do_sample": heat is not None}
            settings = resolve(self._contents.settings, given | sampling, _OFFERED)
            attempts.append((settings, Sampler(settings, options.seed)))
        offs = zip(limits.values(), (math.inf, -math.inf, math.inf), strict=True)
        return _Plan(
            self._protocol.opening(options.language, options.task),
            self._prompt_tokens(options.prompt),
            bool(timestamps),
            bool(conditions and self._earlier),
            attempts,
            *(off if limit is None else limit for limit, off in offs),
        )

    def _prompt_tokens(self, prompt: object) -> list[int]:
        """Its end, if it would take more than half of the context."""
        if not isinstance(prompt, str | None):
            raise InputError(f"the prompt must be text, got {type(prompt).__name__}")
        if not (prompt and prompt.strip()):
            return []
        if not self._earlier:
            raise InputError("the model has no token that marks a prompt, so it takes none")
        check_encoding(prompt, "the prompt")
        tokens = self._tokenizer.encode(f" {prompt.strip()}", add_special_tokens=False).ids
        added = self._tokenizer.get_added_tokens_decoder()
        for token in added.keys() & tokens:
            if added[token].special or token >= self._protocol.first_timestamp:
                raise InputError(f"the prompt holds the special token {added[token].content}")
        return list(tokens[-self._most_earlier :])

    def _segments(
        self, windows: Windows, seconds: float, opening: list[int], plan: _Plan
    ) -> Iterator[Segment]:
        """Each window starts where the last whole segment ended."""
        contents, protocol = self._contents, self._protocol
        is_long = windows.frames > contents.framing.frames
        plan = replace(plan, timestamps=plan.timestamps or (is_long and protocol.has_timestamps))
        opening = protocol.completed(opening, plan.timestamps)
        said, follows, seek, longest = list(plan.prompt), plan.conditions, 0, 0

        def at(frame: int) -> float:
            return round((seek + frame) * contents.framing.hop / contents.sampling_rate, 3)

        while seek < windows.frames:
            earlier = said[-self._most_earlier :] if follows else plan.prompt
            prefix = self._earlier + earlier if earlier else []
            # Each window adds the tokens that it is given to the model's `max_length`.
            longest += min(len(prefix) + len(opening), self._most_earlier)
            whole, is_speech = self._best_attempt(windows.at(seek), prefix, opening, longest, plan)
            follows = plan.conditions and (whole.temperature or 0) < _TOO_HOT_TO_FOLLOW
            frames = min(contents.framing.frames, windows.frames - seek)
            cuts, done = self._cut(whole.tokens, frames) if is_speech else ([], frames)
            for tokens, start, end in cuts:
                is_doubled = len(tokens) > 2 and tokens[-2] >= protocol.first_timestamp
                said += tokens[:-1] if is_doubled else tokens
                times = at(start), max(at(start), min(at(end), round(seconds, 3)))
                text = self.text(tokens)
                yield replace(whole, start=times[0], end=times[1], text=text, tokens=tokens)
            seek += done or frames

    def _cut(
        self, tokens: tuple[int, ...], frames: int
    ) -> tuple[list[tuple[tuple[int, ...], int, int]], int]:
        """A window's segments, each with its first and last frame, and the frames that are done.

        Two timestamps in a row part two segments. Text after the last such pair is unfinished,
        unless a lone timestamp closes it.
        """
        first = self._protocol.first_timestamp

        def frame(token: int) -> int:
            return max(token - first, 0) * self._contents.timestamp_frames

        is_time = [token >= first for token in tokens]
        starts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
        if not starts:
            last = next((token for token in reversed(tokens) if token >= first), first)
            return [(tokens, 0, frame(last) or frames)] if tokens else [], frames
        is_closed = is_time[-2:] == [False, True]
        bounds = [0, *starts, len(tokens)] if is_closed else [0, *starts]
        cuts = [
            (tokens[a : b + (b == bounds[-1])], frame(tokens[a]), frame(tokens[b - 1]))
            for a, b in itertools.pairwise(bounds)
        ]
        return cuts, frames if is_closed else cuts[-1][2]

    def _best_attempt(
        self, features: np.ndarray, prefix: list[int], opening: list[int], extra: int, plan: _Plan
    ) -> tuple[Segment, bool]:
        """The window at the first temperature that gives likely text, and whether it is speech."""
        with self._lock:
            logits = self._hear(features)
            if prefix:
                self._heard = None  # the start is no longer the cache's first token
                logits = self._read([*prefix, opening[0]], 0)
            silence, token = 0.0, self._protocol.no_speech
            if token is not None:
                silence = math.exp(logits[token] - log_sum_exp(logits))
            if opening[1:]:
                logits = self._read(opening[1:], len(prefix) + 1)
            for settings, sample in plan.attempts:
                limited = {**settings, "max_length": settings.get("max_length", math.inf) + extra}
                found = self._attempt([*prefix, *opening], logits, limited, sample, plan.timestamps)
                found = replace(found, no_speech_prob=silence)
                is_unlikely = (found.avg_logprob or 0) < plan.least_logprob
                is_doubtful = is_unlikely or plan.least_logprob == -math.inf
                if is_doubtful and silence > plan.most_no_speech:
                    return found, False
                if not (is_unlikely or (found.compression_ratio or 0) > plan.most_compression):
                    break
        return found, True

    def _attempt(
        self, given: list[int], logits: np.ndarray, settings: Settings, sample: Sampler, timed: bool
    ) -> Segment:
        """Generates after the tokens `given`, which the cache holds. It sets no times."""
        process, ends = Processors(settings, len(given), self._vocabulary), self._protocol.ends
        longest = min(process.max_length or math.inf, self._contents.context)
        made, logprob = list[int](), 0.0
        while True:
            scores = process(given + made, logits)
            if timed:
                self._protocol.keep_time(scores, made)
            made.append(token := sample(scores))
            logprob += float(scores[token]) - log_sum_exp(scores)
            if token in ends or len(given) + len(made) >= longest:
                break
            logits = self._decode(np.array([token], np.int64), len(given) + len(made) - 1)
        width = (self._vocabulary.bit_length() + 7) // 8
        packed = b"".join(each.to_bytes(width, "little") for each in made)
        return Segment(
            0,
            0,
            "",
            tuple(made[:-1] if token in ends else made),
            temperature=settings.get("temperature", 0.0),
            avg_logprob=logprob / len(made),
            compression_ratio=len(packed) / len(zlib.compress(packed)),
        )

    def _hear(self, features: np.ndarray) -> np.ndarray:
        """The logits after the start. Detecting the language may have encoded them already."""
        if self._heard is None or self._heard[0] is not features:
            self._heard = None
            self._heard = features, self._encode(features)
        return self._heard[1]

    def _read(self, tokens: list[int], position: int) -> np.ndarray:
        for at in range(0, len(tokens), self._chunk):
            chunk = np.array(tokens[at : at + self._chunk], np.int64)
            logits: np.ndarray = self._prefill(chunk, position + at)
        return logits
