"""Checks a compiled program against eager PyTorch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from castiron._ir.quantised import is_quantised
from castiron._quantise.prepared import Prepared
from castiron._runtime.program import Program
from castiron._support.errors import VerifyError
from castiron._verify import self_test
from castiron._verify.decisions import Rebuild
from castiron._verify.factorisations import dependence_on_signs, ill_posed
from castiron._verify.noise import WithinNoise, limits_for
from castiron._verify.probes import Point, describe_point, inputs_at, probe_points
from castiron._verify.quantised import StepByStep
from castiron._verify.reference import Reference, ReferenceFails

_ENOUGH_DESPITE_DRIFT = 15  # decibels
_SMALL_SIZES = (
    "PyTorch traces as if no dynamic size were 0 or 1, so it misses what a model does only then. "
    "Give the Dim min=2, or make the model treat those sizes like any other."
)


class Verifier:
    """Tries one method on its example and variations of it, and at each of `probe_points`."""

    def __init__(self, prepared: Prepared) -> None:
        model, self._is_quantised = prepared.model, bool(prepared.report)
        kind: Callable[..., Reference] = Reference
        if prepared.report:
            kind = functools.partial(StepByStep, exact=prepared.exact, graph=prepared.graph)

        def reference_at(point: Point) -> Reference:
            reference = kind(model, inputs_at(model, point), f"at {describe_point(point)}")
            is_untraced = min(point.values()) < 2 and model.framework == "PyTorch"
            return replace(reference, advice=_SMALL_SIZES) if is_untraced else reference

        self._example = kind(model, model.example, varies=True, repeats=True)
        self._examples = [self._example]
        if prepared.report:
            limits = limits_for(prepared.report.outputs, _ENOUGH_DESPITE_DRIFT)
            self._within_noise = WithinNoise(model, model.example, repeats=True, limits=limits)
            if is_quantised(prepared.exact):  # no float graph vouches for it
                self._examples.append(self._within_noise)
        self._probes = [(point, reference_at(point)) for point in probe_points(model)]
        self._seeded = self_test.candidates(self._example)
        # Before there is a program, so that its weights and the model's are not in memory together.
        for reference in (*self._examples, *(reference for _, reference in self._probes)):
            with contextlib.suppress(ReferenceFails):  # `check` says so
                reference.prepare()
        for first in itertools.islice(self._candidates(), 1):
            first.reference.prepare()

    def check(self, program: Program, rebuild: Rebuild) -> tuple[float, list[str]]:
        """Raise VerifyError, or return the error on the example, and what could not be checked.

        The program's state is reset.
        """
        errors, *_ = [example.check(program, rebuild) for example in self._examples]
        notes = list(dependence_on_signs(self._example.model))
        for point, reference in self._probes:
            try:
                reference.check(program, rebuild)
            except ReferenceFails as failure:
                # A Dim starts at 0 unless told otherwise, and many models take no empty input.
                if all(point.values()):
                    notes.append(f"{str(failure).splitlines()[0]} So that size was not checked.")
            except VerifyError:
                model = reference.model
                if not (flaw := ill_posed(model.graph, reference.first_inputs, model.example)):
                    raise
                notes.append(
                    f"{flaw} on made-up inputs {reference.where}. So that size was not checked."
                )
        return max(errors.values(), default=0.0), notes

    def check_results(self, program: Program, rebuild: Rebuild) -> None:
        """For another build of code that has passed `check`, whose steps cannot be looked into."""
        if self._is_quantised:
            self._within_noise.check(program, rebuild)
        else:
            self.check(program, rebuild)

    def trial(self, program: Program, rebuild: Rebuild) -> bytes | None:
        """This method's part of the self-test, once `check` has passed."""
        return self_test.record_trial(self._candidates(), program, rebuild, self._is_quantised)

    def _candidates(self) -> Iterator[self_test.Candidate]:
        """From the start each time, though PyTorch answers each only once."""
        self._seeded, again = itertools.tee(self._seeded)
        return again
