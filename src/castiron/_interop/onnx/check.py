"""Runs an exported model in ONNX Runtime, and compares its answers with PyTorch's."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from castiron._interop.onnx.exact import with_exact_sigmoids
from castiron._interop.onnx.model import to_model
from castiron._interop.sizes import references
from castiron._ir import ops
from castiron._ir.graph import Node, Value
from castiron._ir.quantised import GROUP, BlockQuantisedLinear, Quantize, is_quantised
from castiron._ir.rewrite import Rewriter, rewrite
from castiron._quantise.prepared import Prepared
from castiron._reference.answers import decibels
from castiron._reference.interpreter import interpret
from castiron._reference.model import Answer
from castiron._reference.tensors import comparable, to_constant, to_tensor
from castiron._support.errors import VerifyError
from castiron._support.onnx_packages import onnx_runtime
from castiron._support.temporary import temporary_folder
from castiron._verify.quantised import StepByStep
from castiron._verify.reference import Reference

_NOTABLE_DECIBELS = 6
_SKIP = "To write the file all the same, for another runtime, pass verify=False or --no-verify."

Session = Callable[[Sequence[torch.Tensor]], Answer]


def check_answers(prepared: Prepared, file: Path) -> list[str]:
    """Raises VerifyError, or returns what the user should know."""
    captured, session, notes = prepared.model, _open(file), list[str]()
    stepped = _Stepped(prepared) if prepared.report else None
    exact = functools.cache(lambda: (copy := with_exact_sigmoids(file)) and _open(copy))
    rounded: dict[str, float] = {}
    for reference in references(captured, notes):
        wanted, got = reference.answers[0], session(reference.first_inputs)
        if not stepped:
            wrong = [x for x in reference.findings(got, 0) if x.complaint]
            if wrong and (second := exact()):
                got = second(reference.first_inputs)
                rounded |= {x.name: max(x.error, rounded.get(x.name, 0)) for x in wrong}
            if wrong:
                _compare(reference, got)
            continue
        for name, fused, plain, want in zip(
            reference.names, got, stepped.check(reference), wanted, strict=True
        ):
            if fused.shape == plain.shape == want.shape and want.dtype.kind == "f":
                lost = min(decibels(plain, want), 40) - decibels(fused, want)
                if lost > _NOTABLE_DECIBELS:
                    notes.append(
                        f"On this CPU, ONNX Runtime's integer kernels cost {name!r} another "
                        f"{lost:.0f} dB {reference.where}."
                    )
    return notes + [
        f"The file is right, but ONNX Runtime's Sigmoid loses the digits of values near 0. That "
        f"gives {name!r} an error of {error:.1e} there."
        for name, error in rounded.items()
    ]


def _compare(reference: Reference, got: Answer) -> None:
    if wrong := [x for x in reference.findings(got, 0) if x.complaint]:
        head = f"The answers in ONNX Runtime differ from the model's {reference.where}:"
        raise VerifyError("\n".join([head, *(f"  {x.name}: {x.complaint}" for x in wrong), _SKIP]))


def _open(file: Path, optimised: bool = True) -> Session:
    def attempt(action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as failure:  # its exceptions share no other base
            raise VerifyError(f"ONNX Runtime cannot run the model: {failure}\n{_SKIP}") from None

    onnxruntime = onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # the exception says the same
    options.intra_op_num_threads = torch.get_num_threads()
    # Or else it would round the inputs of layers whose weights alone are quantised.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = attempt(onnxruntime.InferenceSession, file, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]

    def run(inputs: Sequence[torch.Tensor]) -> Answer:
        return list(session.run(None, dict(zip(names, map(comparable, inputs), strict=True))))

    return lambda inputs: attempt(run, inputs)


@dataclass
class _Stepped:
    """Checks a quantised graph as a compile does: from the runtime's own integers at each step."""

    prepared: Prepared

    def __post_init__(self) -> None:
        graph = self.prepared.graph
        integers = [node.output for node in graph.nodes if isinstance(node.op, Quantize)]
        self._exposing = replace(graph, outputs=(*graph.outputs, *integers))
        inputs, outputs = (["value"] * len(x) for x in (graph.inputs, self._exposing.outputs))
        with temporary_folder() as folder:
            to_model(self._exposing, inputs, outputs).save(file := Path(folder, "model.onnx"))
            self._session = _open(with_exact_sigmoids(file) or file, optimised=False)

    def check(self, reference: Reference) -> Answer:
        exact, inputs = self.prepared.exact, reference.first_inputs
        if not is_quantised(exact):
            tensors = interpret(exact, inputs, keep=())
            _compare(reference, [comparable(tensors[value]) for value in exact.outputs])
        graph, got = rewrite(self._exposing, _with_exact_input), self._session(inputs)
        theirs = dict(zip(graph.outputs, got, strict=True))
        steps = StepByStep(
            reference.model, reference.first_inputs, reference.where, exact=exact, graph=graph
        )

        def follow(value: Value, want: torch.Tensor) -> torch.Tensor:
            if value not in theirs:
                return want
            steps._compare(theirs[value], want, value, str(graph.producers[value].origin))
            return to_tensor(theirs[value], value.dtype)

        interpret(graph, inputs, follow, keep=())
        return got[: len(exact.outputs)]


def _with_exact_input(b: Rewriter, node: Node) -> Value | None:
    """The file rounds only the weights of a block-quantised layer."""
    if not isinstance(node.op, BlockQuantisedLinear):
        return None
    x, whole, bias, scales = node.inputs
    assert whole.data is not None and scales.data is not None
    each = to_tensor(scales.data, scales.dtype).float().repeat_interleave(GROUP, 1)
    weight = to_tensor(whole.data, whole.dtype) * each[:, : whole.data.shape[1]]
    return b.add(ops.Linear(), x, to_constant(weight), bias)
