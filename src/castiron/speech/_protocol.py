"""The special tokens of Whisper, as its generation config gives them, and the rules for them."""

from collections.abc import Sequence

import numpy as np

from castiron._support.errors import InputError
from castiron.llm._sampling import log_sum_exp
from castiron.llm._settings import listed
from castiron.speech._contents import WhisperContents


class Protocol:
    def __init__(self, contents: WhisperContents, vocabulary: int) -> None:
        self._contents, get = contents, contents.protocol.get
        self._languages = {name.strip("<|>"): x for name, x in get("lang_to_id", {}).items()}
        self._tasks: dict[str, int] = get("task_to_id", {})
        self._is_english_only = get("is_multilingual") is False or not self._languages
        self._untimed: int | None = get("no_timestamps_token_id")
        self._latest_start: int | None = get("max_initial_timestamp_index")
        self.ends: Sequence[int] = listed(contents.settings.get("eos_token_id"))
        self.first_timestamp = vocabulary if self._untimed is None else self._untimed + 1
        self.has_timestamps = self.first_timestamp < vocabulary
        self.no_speech = None if self._untimed is None else self._untimed - 1

    @property
    def languages(self) -> tuple[str, ...]:
        return () if self._is_english_only else tuple(sorted(self._languages))

    def opening(self, language: object, task: object) -> list[int | None]:
        """The tokens that follow the start. The first is None if the language must be detected."""
        get = self._contents.protocol.get
        if task not in (None, "transcribe", *(() if self._is_english_only else self._tasks)):
            known = "transcribe" if self._is_english_only else " or ".join(sorted(self._tasks))
            raise InputError(f"this model's task must be {known}, got {task!r}")
        code = None if language is None else self._code(language)
        if self._is_english_only:
            code = task = None
        own_language, task = get("language"), task or get("task")
        code = code or (own_language and self._code(own_language))
        forced = [] if code or task else [token for _, token in get("forced_decoder_ids", ())]
        first = self._languages.get(code) if code else next(iter(forced), None)
        rest = [*forced[1:], self._tasks.get(str(task or (code and "transcribe")))]
        kept = [token for token in (first, *rest) if token not in (None, self._untimed)]
        return [None, *kept] if first is None and self._languages else kept

    def completed(self, opening: Sequence[int], timestamps: bool) -> list[int]:
        untimed = [] if timestamps or self._untimed is None else [self._untimed]
        return [self._contents.decoder_start, *opening, *untimed]

    def likeliest_language(self, logits: np.ndarray) -> int:
        return int(max(sorted(self._languages.values()), key=logits.__getitem__))

    def language_in(self, tokens: Sequence[int]) -> str | None:
        return next((code for code, token in self._languages.items() if token in tokens), None)

    def keep_time(self, scores: np.ndarray, made: Sequence[int]) -> None:
        """Bans tokens, so that timestamps enclose each run of text and never go back."""
        first = self.first_timestamp
        texts, times = scores[:first], scores[first:]
        texts[-1] = -np.inf  # it says that there are no timestamps
        if not made:
            texts[:] = -np.inf
            if self._latest_start is not None:
                times[self._latest_start + 1 :] = -np.inf
        elif (latest := next((x for x in reversed(made) if x >= first), None)) is not None:
            if made[-1] < first:
                times[: latest + 1 - first] = -np.inf
            elif len(made) > 1 and made[-2] < first:  # it closed a run
                times[: latest - first] = texts[: min(self.ends, default=0)] = -np.inf
            else:
                times[:] = -np.inf
        if log_sum_exp(times) > texts.max():
            texts[:] = -np.inf

    def _code(self, language: object) -> str:
        name = language.lower().strip("<|>") if isinstance(language, str) else ""
        code = self._contents.language_codes.get(name, "en" if name == "english" else name)
        if code not in (known := self.languages or ("en",)):
            raise InputError(f"this model has no language {language!r}. It has {', '.join(known)}")
        return code
