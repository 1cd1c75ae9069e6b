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
from castiron._reference.model import Answer, Inputs, Model

_GIVE_AN_EXAMPLE = "castiron made these inputs up. Give typical ones with --example, or as `args`."


@contextlib.contextmanager
def _advice(text: str) -> Iterator[None]:
    """ONNX Runtime's errors have no common base."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(f"{str(error).strip()}\n{text}".strip()) from error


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
        return self._answers(calls, nudged=False)

    def float64_answers(self, calls: Iterable[Inputs]) -> Iterator[Answer]:
        """ONNX Runtime has few float64 kernels. Another rounding shows as much of the error."""
        return self._answers(calls, nudged=True)

    @functools.cached_property
    def _session(self) -> Session:
        return Session(self.file, self.findings)

    def _answers(self, calls: Iterable[Inputs], nudged: bool) -> Iterator[Answer]:
        with _advice("If the model is valid, compile it unchecked: --no-verify, or verify=False."):
            session = Session(self.file, self.findings, nudged) if nudged else self._session
        for call, tensors in enumerate(calls):
            inputs = dict(zip(self.signature.input_names, tensors, strict=True))
            if others := [k for k, x in self.fixed.items() if not torch.equal(x, inputs[k])]:
                raise ValueError(f"the program is for one value of {others[0]!r}")
            with _advice(_GIVE_AN_EXAMPLE * self.is_made_up):
                answer = session.run(self.signature.output_names, inputs, call)
                self._refuse_beyond_bounds(answer)
            yield answer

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
