"""Compares a quantised program with a model that rounds differently, or not at all."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from castiron._ir.graph import Value
from castiron._quantise.noise import Loss, is_magnitude
from castiron._reference.answers import balanced_decibels, decibels, error, informative
from castiron._reference.model import Answer
from castiron._runtime.opened import open_method
from castiron._runtime.program import Program
from castiron._verify.reference import Finding, Reference
from castiron._verify.ties import differs_only_at_ties

# Other inputs may lose this many decibels more than those at compile time, or stay above this.
_SLACK, _ALWAYS_ENOUGH = 12, 30
_LEAST_DECIBELS = 3  # a result of zeros has none
_NEAR_TIE = 1 / 8  # of the scores' scale


class Limit(NamedTuple):
    """What an output may lose on other inputs than those at compile time."""

    least_decibels: int
    most_percent_differing: int  # of its informative elements
    least_balanced_decibels: int = 0


def limit_for(loss: Loss, enough: int = _ALWAYS_ENOUGH, slack: int = _SLACK) -> Limit:
    least = np.clip(loss.decibels - slack, np.clip(loss.decibels - 1, -99, _LEAST_DECIBELS), enough)
    share = min(loss.share, 0.8)
    percent = 100 * min(3 * share + 0.02, (1 + share) / 2)
    balanced = np.clip(loss.balanced_decibels - slack, 0, enough)
    return Limit(round(least), round(percent), round(balanced))


def limits_for(outputs: Mapping[str, Loss], enough: int = _ALWAYS_ENOUGH) -> dict[str, Limit]:
    return {name: limit_for(loss, enough) for name, loss in outputs.items()}


def noise_attachment(by_method: Mapping[str, Mapping[str, Loss]]) -> dict[str, bytes]:
    limits = {method: limits_for(outputs) for method, outputs in by_method.items()}
    return {"quantised": json.dumps(limits).encode()} if limits else {}


def noise_limits(program: Program) -> Mapping[str, Limit] | None:
    opened = open_method(program)
    stored = json.loads(opened.bundle.attachments.get("quantised", b"{}")).get(opened.method.name)
    return stored and {name: Limit(*numbers) for name, numbers in stored.items()}


@dataclass(frozen=True, kw_only=True)
class WithinNoise(Reference):
    limits: Mapping[str, Limit]

    def _findings(self, answer: Answer, call: int) -> Iterator[Finding]:
        graph = self.model.graph
        results = zip(self.names, self.results(graph), answer, self.answers[call], strict=True)
        for name, value, got, want in results:
            limit = self.limits.get(name, Limit(_LEAST_DECIBELS, 90))  # a changed input
            if got.shape != want.shape:  # rounding may decide how many boxes there are
                is_wrong = all(isinstance(size, int) for size in value.shape)
                complaint = f"shape {got.shape}, where {self.model.framework} has {want.shape}"
                yield Finding(name, 1.0, complaint * is_wrong)
            elif want.dtype.kind == "f":
                yield Finding(name, error(got, want), _too_noisy(got, want, limit))
            else:
                share = float(np.sum(got != want) / max(want.size, 1))
                if is_magnitude(graph, value):
                    complaint = _too_noisy(got.astype(float), want.astype(float), limit)
                else:
                    complaint = self._too_many_differ(call, value, got, want, limit)
                yield Finding(name, share, complaint)

    def culprit(self, program: Program, call: int) -> str:
        return "The file is quantised. Inputs unlike its calibration data lose more."

    def _too_many_differ(
        self, call: int, value: Value, got: np.ndarray, want: np.ndarray, limit: Limit
    ) -> str:
        count, among = np.sum(got != want), max(informative(want), want.size // 100)
        allowed = math.ceil(limit.most_percent_differing / 100 * among)
        is_blank = informative(want) > 0 and informative(got) == 0
        if count <= allowed and not is_blank:
            return ""
        if differs_only_at_ties(self._graph(call), self.inputs(call), value, got, want, _NEAR_TIE):
            return ""
        if is_blank:
            return _blank(got)
        return f"{count} of {want.size} values differ, and quantisation explains {allowed}"


def _too_noisy(got: np.ndarray, want: np.ndarray, limit: Limit) -> str:
    finite = want[np.isfinite(want)].astype(float)
    if finite.size and np.ptp(finite) > _NEAR_TIE * np.abs(finite).max() and not informative(got):
        return _blank(got)
    if (found := decibels(got, want)) < (least := limit.least_decibels):
        return f"{found:.0f} dB above the noise, and {least} are needed"
    least = limit.least_balanced_decibels
    if least >= _LEAST_DECIBELS and (found := balanced_decibels(got, want)) < least:
        return f"its small values are {found:.0f} dB above the noise, and {least} are needed"
    return ""


def _blank(got: np.ndarray) -> str:
    return f"every value is {float(got.flat[0]) + 0:g}, and the model's vary"
