"""Makes the record against which `castiron-run --self-test` checks a file on its device.

Its inputs are seeded, since the example may be private. It stays small because a large input is
drawn from a few values, and a large result is kept as digests of runs of elements.
`_runtime/runner/self_test.c` reads it.
"""

import contextlib
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from castiron._reference.answers import TOLERANCE, scales
from castiron._reference.model import Answer
from castiron._runtime.program import Program
from castiron._verify.decisions import Rebuild
from castiron._verify.inputs import is_ascending, like_example, seeded_values
from castiron._verify.loops import loops_end
from castiron._verify.reference import Reference, ReferenceFails, left_domain

_VERSION = 1
_DIGEST = np.dtype([("sum", "<f8"), ("scale", "<f4"), ("marks", "<u4")])

_LARGEST_WHOLE_INPUT = 1024  # elements
_DRAWN_FROM = 256
_MOST_STORED_BYTES = 256 << 10  # of an input that must be stored whole
_DIGESTS_IN_A_CALL, _DIGESTS_IN_A_RESULT = 512, range(8, 129)

_MARGIN = 4  # a device may round differently, so it may be this many times as far off as we are
_TOLERANCES = (TOLERANCE, 256 * TOLERANCE)  # the second is for an ill-conditioned result
# A quantised result is recorded as the program gave it, since PyTorch's drifts from it. Another
# build may drift as far, but a result of zeros must still fail.
_QUANTISED_TOLERANCES = (1 / 256, 1 / 8)
_ELEMENTS_FOR_A_TIE = 50_000


class Candidate(NamedTuple):
    reference: Reference
    stored: Sequence[torch.Tensor]  # for each input, the values that it is drawn from


def attachments(trials: Sequence[bytes | None]) -> dict[str, bytes]:
    """The record for a file, from the trial of each of its methods."""
    sized = b"".join(struct.pack("<Q", len(each or b"")) + (each or b"") for each in trials)
    return {"self-test": struct.pack("<I", _VERSION) + sized} if trials else {}


def candidates(example: Reference) -> Iterator[Candidate]:
    """Seeded inputs that the model takes, with its answers. The most varied come first."""
    model, graph = example.model, example.model.graph
    given = example.first_inputs
    for draws in seeded_values(model):
        stored = list(map(_stored_values, given, draws))
        if any(values.nbytes > _MOST_STORED_BYTES for values in stored):
            return
        inputs = [
            _drawn(values, x.shape, port)
            for port, (values, x) in enumerate(zip(stored, given, strict=True))
        ]
        if not loops_end(graph, given, [inputs] * (1 + bool(graph.state))):
            continue
        seeded = replace(
            example,
            first_inputs=like_example(model, inputs),
            where="on seeded inputs",
            is_made_up=True,
            varies=False,
            repeats=bool(graph.state),
        )
        with contextlib.suppress(ReferenceFails):  # as when offsets must start at zero
            if not left_domain(seeded.answers[0], example.answers[0]):
                yield Candidate(seeded, stored)


def record_trial(
    candidates: Iterable[Candidate], program: Program, rebuild: Rebuild, quantised: bool
) -> bytes | None:
    """Inputs and answers for one method; None if none would serve."""
    for reference, stored in candidates:
        if reference.runs(program):
            reference.check(program, rebuild)
            if trial := _trial(reference, stored, program, quantised):
                return trial
    return None


def _stored_values(example: torch.Tensor, draw: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """Of the example, only the shape is used, and whether its rows ascend as offsets must."""
    if is_ascending(example):
        values = draw(example.numel()).reshape(example.shape)
        if not example.is_floating_point():
            values = torch.arange(example.shape[-1]).to(example.dtype).expand(example.shape)
        return values.sort().values.flatten()
    return draw(example.numel() if example.numel() <= _LARGEST_WHOLE_INPUT else _DRAWN_FROM)


def _drawn(values: torch.Tensor, shape: torch.Size, port: int) -> torch.Tensor:
    if len(values) < shape.numel():
        values = values[_picks(shape.numel(), len(values), port)]
    return values.reshape(shape)


def _picks(count: int, among: int, seed: int) -> torch.Tensor:
    noise = _mix(np.arange(count, dtype=np.uint32) + _mix(np.array([seed], np.uint32)))
    return torch.from_numpy(noise.astype(np.int64) % among)


def _trial(
    reference: Reference, stored: Sequence[torch.Tensor], program: Program, quantised: bool
) -> bytes | None:
    record = b""
    for tensor, values in zip(reference.first_inputs, stored, strict=True):
        record += struct.pack(f"<{tensor.ndim}qQ", *tensor.shape, len(values))
        raw = values.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        record += raw.numpy().tobytes()

    graph = reference.model.graph
    ports = [len(graph.inputs) + place for place in range(len(graph.outputs))]
    ports += reference.model.written_inputs
    pairs = zip(reference.runs(program), reference.answers, strict=False)
    checks = [list(_checks(ports, got, want, quantised)) for got, want in pairs]
    record += struct.pack("<I", len(checks))
    record += b"".join(struct.pack("<I", len(call)) + b"".join(call) for call in checks)
    return record if any(checks) else None


def _checks(ports: Sequence[int], ours: Answer, theirs: Answer, quantised: bool) -> Iterator[bytes]:
    """Leaves out a result that ties have changed too much for a check to mean anything."""
    each = _DIGESTS_IN_A_CALL // max(len(ports), 1)
    each = min(max(each, _DIGESTS_IN_A_RESULT[0]), _DIGESTS_IN_A_RESULT[-1])
    for port, got, want in zip(ports, ours, theirs, strict=True):
        if got.shape != want.shape:
            continue
        count = max(min(each, want.size), 1)
        here, digests = _digests([got, want], count)
        here["scale"] = _digest_scales(got, count)
        distance = np.abs(here["sum"] - digests["sum"])
        tolerance, widest = _QUANTISED_TOLERANCES if quantised else _TOLERANCES
        scale = here["scale"].astype(np.float64)
        while tolerance < widest and (_MARGIN * distance > tolerance * scale).any():
            tolerance *= 2
        is_close = (_MARGIN * distance <= tolerance * scale) | quantised
        misses = int(np.sum(~is_close | (here["marks"] != digests["marks"])))
        spare = 2 * misses
        if want.dtype.kind != "f":
            spare += min(want.size // _ELEMENTS_FOR_A_TIE, count // 4)
        if 2 * spare > count:
            continue
        # PyTorch's last bits vary with the machine, and a file's must not. So a sum that is well
        # within the tolerance of the program's is rounded to that.
        digests["sum"][is_close], digests["scale"] = here["sum"][is_close], here["scale"]
        header = struct.pack(f"<IIIf{want.ndim}q", port, count, spare, tolerance, *want.shape)
        yield header + digests.tobytes()


def _digests(results: Sequence[np.ndarray], count: int) -> np.ndarray:
    """A row of sums and marks for each of some results of one shape."""
    digests = np.zeros((len(results), count), _DIGEST)
    flats = [result.reshape(-1) for result in results]
    for index, run in enumerate(_runs(flats[0].size, count)):
        noise = _mix(np.arange(run.start, run.stop, dtype=np.uint32))
        for row, flat in zip(digests, flats, strict=True):
            row["sum"][index], row["marks"][index] = _sum_and_marks(flat[run], noise)
    return digests


def _sum_and_marks(values: np.ndarray, noise: np.ndarray) -> tuple[float, int]:
    """With random signs, errors cannot cancel, and they add up as the root of their squares."""
    total = 0.0
    if values.dtype.kind == "f":
        signs, finite = (noise.view(np.int32) >> 31 | 1).astype(values.dtype), np.isfinite(values)
        total = (values * signs)[finite].sum(dtype=np.float64)
        if finite.all():
            return total, 0
        values, noise = values[~finite], noise[~finite]
        values = np.select([np.isnan(values), values > 0], [1, 2], 3)
    low, high = values.astype("<i8").view("<u4").reshape(-1, 2).T
    return total, int(_mix(low + _mix(high + noise)).sum(dtype=np.uint32))


def _digest_scales(result: np.ndarray, count: int) -> list[float]:
    if result.dtype.kind != "f" or not result.size:
        return [0.0] * count
    squares = np.square(scales(np.where(np.isfinite(result), result, 0)))
    each = np.broadcast_to(squares, result.shape).flat
    return [min(math.sqrt(each[run].sum()), 3e38) for run in _runs(result.size, count)]


def _runs(size: int, count: int) -> list[slice]:
    return [slice(index * size // count, (index + 1) * size // count) for index in range(count)]


def _mix(x: np.ndarray) -> np.ndarray:
    for _ in range(3):
        x = (x ^ x >> 16) * np.uint32(0x9E3779B1) + np.uint32(1)
    mixed: np.ndarray = x ^ x >> 16
    return mixed
