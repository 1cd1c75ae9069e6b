"""An ONNX model that has been read, whose expected answers come from ONNX Runtime."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from castiron._frontends.onnx.context import Findings
from castiron._frontends.onnx.files import File
from castiron._frontends.onnx.onnx_runtime import Session
from castiron._ir.sizes import symbols, upper
from castiron._reference.answers import error
from castiron._reference.model import Answer, Inputs, Model

_MOST_RUNS, _MOST_FLOPS = 24, 1 << 38  # in all, for one call
_GIVE_AN_EXAMPLE = "castiron made these inputs up. Give typical ones with --example, or as `args`."


def _farthest(want: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
    errors = [error(other, want) for other in others]
    return others[int(np.argmax(np.where(np.isfinite(errors), errors, -1)))]


@contextlib.contextmanager
def _advice(text: str) -> Iterator[None]:
    """ONNX Runtime's errors have no common base."""
    try:
        yield
    except Exception as failure:
        raise RuntimeError(f"{str(failure).strip()}\n{text}".strip()) from failure


@dataclass(frozen=True)
class OnnxModel(Model):
    framework = "ONNX Runtime"

    file: File
    inputs: Inputs
    findings: Findings
    fixed: Mapping[str, torch.Tensor]  # the inputs whose values are compiled in
    is_made_up: bool  # the example

    @property
    def example(self) -> Inputs:
        return self.inputs

    def answers(self, calls: Iterable[Inputs]) -> Iterator[Answer]:
        with _advice("If the model is valid, compile it unchecked: --no-verify, or verify=False."):
            session = self._session
        for call, tensors in enumerate(calls):
            inputs = dict(zip(self.signature.input_names, tensors, strict=True))
            if others := [k for k, x in self.fixed.items() if not torch.equal(x, inputs[k])]:
                raise ValueError(f"the program is for one value of {others[0]!r}")
            with _advice(_GIVE_AN_EXAMPLE * self.is_made_up):
                answer = session.run(self.signature.output_names, inputs, call)
                self._refuse_beyond_bounds(answer)
            yield answer

    def float64_answers(self, calls: Iterable[Inputs]) -> Iterator[Answer]:
        """ONNX Runtime has few float64 kernels. Other roundings show as much of the error.

        Only some of them tip a near tie, so these are the farthest of several.
        """
        calls, nudged = list(calls), Session(self.file, self.findings, nudged=True)
        flops = sum(node.flops for node in self.graph.nodes)
        varies = any(x.is_floating_point() for x in self.example)
        count = max(min(_MOST_RUNS, _MOST_FLOPS // max(flops, 1)), 1) if varies else 1
        names = self.signature
        for call, (tensors, plain) in enumerate(zip(calls, self.answers(calls), strict=True)):
            inputs = dict(zip(names.input_names, tensors, strict=True))
            runs = [
                each.run(names.output_names, inputs, call, seed)
                for seed, each in enumerate([nudged, *[self._session] * (count - 1)], 1)
            ]
            yield [_farthest(want, others) for want, *others in zip(plain, *runs, strict=True)]

    @functools.cached_property
    def _session(self) -> Session:
        return Session(self.file, self.findings)

    def _refuse_beyond_bounds(self, answer: Sequence[np.ndarray]) -> None:
        """The program is right to refuse such a call."""
        chosen = set(self.findings.data_sizes.values())
        for name, value, array in zip(
            self.signature.output_names, self.graph.outputs, answer, strict=True
        ):
            for size, found in zip(value.shape, array.shape, strict=False):
                if found > upper(size) and (limiting := symbols(size) & chosen):
                    names = ", ".join(sorted(map(str, limiting)))
                    raise ValueError(f"{name!r} is longer than the bound on {names} allows.")
