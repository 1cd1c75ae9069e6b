"""Exports an entry's samples, compiles them as one program, and compares it with eager PyTorch."""

import contextlib
import io
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

import castiron
from castiron._backends.cpu import targets
from castiron._frontends.torch.draws import used_draws
from castiron._frontends.torch.float64 import run_in_float64
from castiron._frontends.torch.model import choosing_alike
from castiron._frontends.torch.sources import quiet_torch
from castiron._reference.answers import CONDITIONING_FACTOR, TOLERANCE, error
from castiron._reference.tensors import as_pairs
from castiron._runtime.program import poison
from conformance.samples import Batch, Sample, draw_samples
from conformance.verdicts import FAULTS, Outcome, Verdict

_REFUSAL = "The model uses operators that castiron cannot compile:"

# These may give the index of any one among equal values. Each has the place of its indices
# among its results, and of `dim` among its arguments.
_FREE_AT_TIES = {
    **dict.fromkeys(("topk", "kthvalue"), (1, 2)),
    **dict.fromkeys(("sort", "median", "nanmedian", "mode"), (1, 1)),
    "argsort": (0, 1),
}


def check_entry(entry: Any, dtype: torch.dtype, target: str = "native") -> Verdict:
    with quiet_torch(), torch.no_grad():
        samples = draw_samples(entry, dtype)
        if not samples:
            return Verdict(Outcome.unsampled)
        verdict = _check_samples(entry.name, samples, target)
        if verdict.outcome in (Outcome.refused, Outcome.unexported):
            # The entry cannot pass, but that must not hide a wrong answer to another sample.
            alone = (_check_samples(entry.name, [sample], target) for sample in samples)
            verdict = next((found for found in alone if found.outcome in FAULTS), verdict)
        return replace(verdict, samples=len(samples))


def _export(samples: Sequence[Sample]) -> ExportedProgram:
    with contextlib.redirect_stderr(io.StringIO()):  # where it fails, it prints the whole graph
        return torch.export.export(batch := Batch(samples), batch.arguments())


def _runs_in_pytorch(samples: Sequence[Sample], exported: ExportedProgram) -> bool:
    try:
        exported.module()(*Batch(samples).arguments())
    except Exception:
        return False
    return True


def _check_samples(name: str, samples: Sequence[Sample], target: str) -> Verdict:
    try:
        exported = _export(samples)
    except Exception as failure:
        return Verdict(Outcome.unexported, type(failure).__name__)
    arguments = Batch(samples).arguments()
    only = targets.native().name if target == "native" else target  # no other build would run
    try:
        program = castiron.compile(exported, target=only, verify=False)
        poison(program)
        results = program(*arguments)
    except Exception as failure:
        heading, *lines = str(failure).splitlines() or [""]
        if isinstance(failure, castiron.CompileError) and heading == _REFUSAL:
            listed = [line.strip() for line in lines[:-1] if not line.startswith("    ")]
            return Verdict(Outcome.refused, "; ".join(listed))
        if isinstance(failure, castiron.Error) and not _runs_in_pytorch(samples, exported):
            return Verdict(Outcome.unexported, "the exported program fails in PyTorch too")
        return Verdict(Outcome.crashed, traceback.format_exc(limit=-4))
    answers = _answers(samples, exported)
    for number, (sample, got, given) in enumerate(zip(samples, results, arguments, strict=True)):
        for difference in _differences(name, sample, [*got, *given], answers[number]):
            return Verdict(Outcome.wrong, f"sample {number}, {difference}")
    return Verdict(Outcome.passed)


def _answers(samples: Sequence[Sample], exported: ExportedProgram) -> list[list[Any]]:
    """For each sample: the results, and then the arguments as the call left them."""
    arguments = (batch := Batch(samples)).arguments()
    with choosing_alike(exported, 0 if used_draws(exported) else None):
        return [[*x, *after] for x, after in zip(batch(*arguments), arguments, strict=True)]


def _differences(name: str, sample: Sample, got: list[Any], want: list[Any]) -> Iterator[str]:
    if len(got) != len(want):
        yield f"{len(got)} results and arguments, not {len(want)}"
    for place, (ours, theirs) in enumerate(zip(got, want, strict=False)):
        if isinstance(theirs, Tensor):
            ours = _as_tensor(ours, theirs.dtype)
        else:
            ours, theirs = (torch.tensor(np.asarray(x, np.float64)) for x in (ours, theirs))
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            yield f"result {place}: {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
        elif (found := _error(ours, theirs)) > TOLERANCE:
            if name in _FREE_AT_TIES and place == _FREE_AT_TIES[name][0]:
                is_right = _picks_the_same(sample, _FREE_AT_TIES[name][1], ours, theirs)
            else:
                is_right = found <= CONDITIONING_FACTOR * _own_error(sample, place, theirs)
            if not is_right:
                yield f"result {place}: error {found:.1e}"


def _as_tensor(result: Any, dtype: torch.dtype) -> Tensor:
    """A call with no tensor arguments returns NumPy arrays, in which bfloat16 is its bits."""
    tensor = torch.as_tensor(result)
    return tensor.view(dtype) if (tensor.dtype, dtype) == (torch.uint16, torch.bfloat16) else tensor


def _error(got: Tensor, want: Tensor) -> float:
    got, want = as_pairs(got), as_pairs(want)
    return error(*((x.double() if x.is_floating_point() else x).numpy() for x in (got, want)))


def _own_error(sample: Sample, place: int, answer: Tensor) -> float:
    """How far PyTorch is from itself in float64; zero where that cannot be found."""
    batch = Batch([sample])
    try:
        (results,), ((tensors,), _) = run_in_float64(batch, (batch.arguments(), {}))
        found = _error(answer, [*results, *tensors][place])
    except Exception:
        return 0
    return found if np.isfinite(found) else 0


def _picks_the_same(sample: Sample, dim_place: int, ours: Tensor, theirs: Tensor) -> bool:
    """Whether our indices are distinct places of the values that PyTorch's pick."""
    x = torch.atleast_1d(sample.args[0])
    dim = sample.kwargs.get("dim", (*sample.args, -1, -1)[dim_place]) % x.ndim
    ours, theirs = (i.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :]) for i in (ours, theirs))
    if sample.kwargs.get("stable") or ours.min() < 0 or ours.max() >= x.shape[dim]:
        return False
    is_distinct = ours.sort(dim).values.diff(dim=dim).all()
    return bool(is_distinct) and _error(x.gather(dim, ours), x.gather(dim, theirs)) == 0
