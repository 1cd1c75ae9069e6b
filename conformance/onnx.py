"""Runs ONNX's backend node tests through castiron. It fails if any is wrong or crashes."""

import argparse
import functools
import gc
import logging
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import castiron
import castiron._driver.pipeline  # once, for all children
from castiron._frontends.onnx.capture import capture_onnx
from castiron._frontends.onnx.files import CODES
from castiron._runtime.program import run_ports
from conformance.options import ROOT, add_arguments, is_named
from conformance.verdicts import FAULTS, Outcome, Verdict, run
from harness.markdown import paragraph, table

_FIXED = "with an input's value compiled in"
_ROUNDED, _AS_THEIRS = "rounded", "the answer is ONNX Runtime's"
_BFLOAT16_RTOL = 2**-6  # as in ONNX's own runner


@functools.cache
def _cases() -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        return {case.name.removeprefix("test_"): case for case in collect_testcases(None)}


def _reason_to_exclude(name: str) -> str | None:
    graph = _cases()[name].model.graph
    if any(
        x.type.tensor_type.elem_type not in CODES.values() for x in (*graph.input, *graph.output)
    ):
        return "an input or output is a sequence, an optional, or of a type that castiron lacks"
    if "training" in name or any("training" in node.domain for node in graph.node):
        return "training"
    return "the expected output is one random draw" if name.startswith("bernoulli") else None


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m conformance.onnx",
        description=__doc__,
        epilog="A run of every test writes docs/onnx-operators.md.",
    )
    add_arguments(parser, "tests", "'relu' or 'resize_*'")
    options = parser.parse_args()
    chosen = [
        (name, "onnx")
        for name in _cases()
        if is_named(name, options.names)
        if not _reason_to_exclude(name)
    ]
    if not chosen:
        parser.error("no test that is not excluded has such a name")
    logging.getLogger("castiron").setLevel(logging.ERROR)
    gc.freeze()
    verdicts = {
        name: x for (name, _), x in run(_check, chosen, options.results, options.resume).items()
    }
    print(_totals(verdicts))
    if not options.names:
        (ROOT / "docs" / "onnx-operators.md").write_text(_page(verdicts))
    return any(verdict.outcome in FAULTS for verdict in verdicts.values())


def _array(x: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def _check(name: str, _: str) -> Verdict:
    """The test's own outputs judge, since ONNX Runtime lacks some of these operators and types."""
    case = _cases()[name]
    for inputs, outputs in case.data_sets:
        inputs = list(map(_array, inputs))
        try:
            program = castiron.compile(case.model, inputs, verify=False)
        except castiron.CompileError as error:
            if type(error) is not castiron.CompileError:
                raise
            return Verdict(Outcome.refused, "".join(str(error).splitlines()[:2][-1:]).strip())
        model = capture_onnx(case.model, inputs, None, None, None)
        bits = [x.view(np.uint16) if x.dtype.name == "bfloat16" else x for x in inputs]
        for place, (got, want) in enumerate(zip(run_ports(program, bits), outputs, strict=True)):
            if problem := _difference(got, _array(want), case.rtol, case.atol):
                theirs = next(model.answers([model.example]))[place]
                is_rounding = not _difference(got, theirs, case.rtol, _last_digit(theirs))
                return (
                    Verdict(_ROUNDED, _AS_THEIRS)
                    if is_rounding
                    else Verdict(Outcome.wrong, problem)
                )
    return Verdict(Outcome.passed, _FIXED * bool(model.fixed), len(case.data_sets))


def _last_digit(want: np.ndarray) -> float:
    """Of a result's largest element. A sum that cancels keeps that much rounding."""
    is_wide = want.dtype in (np.float32, np.float64)
    return float(np.spacing(np.abs(want[np.isfinite(want)]).max(initial=0))) if is_wide else 0


def _difference(got: np.ndarray, want: np.ndarray, rtol: float, atol: float) -> str:
    if want.dtype.name == "bfloat16":
        got, want = got.view(want.dtype).astype(np.float32), want.astype(np.float32)
        rtol = max(rtol, _BFLOAT16_RTOL)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)}, and should be {want.dtype}{list(want.shape)}"
    is_float = want.dtype.kind == "f"
    same = np.isclose(got, want, rtol, atol, equal_nan=True) if is_float else got == want
    return "" if same.all() else f"{got[~same][0]}, and should be {want[~same][0]}"


def _totals(verdicts: Mapping[str, Verdict]) -> str:
    def row(title: str, some: list[Verdict]) -> list[object]:
        counts, fixed = Counter(x.outcome for x in some), sum(x.detail == _FIXED for x in some)
        shares = ((counts[Outcome.passed] - less) / max(len(some), 1) for less in (0, fixed))
        others = (counts[outcome] for outcome in (_ROUNDED, Outcome.refused, *FAULTS))
        passes = (counts[Outcome.passed] - fixed, fixed)
        return [title, len(some), *passes, *others, *(f"{share:.1%}" for share in shares)]

    header = ["tests", "count", "pass", "pass, fixed", _ROUNDED, "refused", "wrong", "crashed"]
    plain = [verdict for name, verdict in verdicts.items() if "_expanded" not in name]
    rows = [row("all", list(verdicts.values())), row("not `_expanded`", plain)]
    return table([*header, "share", "share without fixed"], rows)


def _page(verdicts: Mapping[str, Verdict]) -> str:
    failures: dict[tuple[str, str], list[str]] = {}
    operators: dict[str, Counter[str]] = {}
    for name, verdict in sorted(verdicts.items()):
        if verdict.outcome != Outcome.passed:
            cause = textwrap.shorten(verdict.detail, 160, placeholder=" …")
            failures.setdefault((verdict.outcome, cause), []).append(f"`{name}`")
        if len(nodes := _cases()[name].model.graph.node) == 1 and "_expanded" not in name:
            operators.setdefault(nodes[0].op_type, Counter())[verdict.outcome] += 1
    whole = [name for name, counts in sorted(operators.items()) if set(counts) == {Outcome.passed}]
    excluded = Counter(filter(None, map(_reason_to_exclude, _cases())))
    return (Path(__file__).with_name("onnx.template.md").read_text()).format(
        onnx=onnx.__version__,
        count=len(_cases()),
        totals=_totals(verdicts),
        failures=table(
            ["outcome", "cause", "tests"], ([*k, ", ".join(x)] for k, x in failures.items())
        ),
        operators=paragraph(", ".join(f"`{name}`" for name in whole)),
        exclusions=table(["why", "tests"], excluded.items()),
    )


if __name__ == "__main__":
    sys.exit(main())
