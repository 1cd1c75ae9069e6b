"""The dynamic sizes of a file for another runtime, which checks little of a call by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.size_coverage import gaps
from castiron._ir.dynamic import Check, CheckFinite
from castiron._ir.sizes import Size
from castiron._reference.model import Model
from castiron._verify.probes import (
    describe_point,
    example_point,
    inputs_at,
    narrowed_ranges,
    probe_points,
)
from castiron._verify.reference import Reference, ReferenceFails
from castiron._verify.ties import deciders, has_no_fixed_answer


@dataclass(frozen=True)
class Assumption:
    """The trace took `size` to be `least` or more. The file must fail where it is not."""

    size: Size
    least: int
    text: str


def assumptions(model: Model) -> list[Assumption]:
    """Where one is broken, the model may well work, but otherwise than the graph."""
    found = [Assumption(x.holds, 1, x.text) for x in model.graph.guards if x.is_traced]
    if not (isinstance(model, TorchModel) and model.source.is_users_export):
        return found
    example = example_point(model) or {}
    narrowed = model.narrowed_sizes(example)
    for s in example:
        text = f"the model was exported for {s.lower} <= {s} <= {s.upper}"
        # PyTorch records a minimum of 2 for any unnamed Dim, and most models are right at 1 too.
        is_cut = (
            s.lower == 2 and not Reference(model, inputs_at(model, {**example, s: 1})).fits_graph
        )
        if s in narrowed or s.lower > 2 or is_cut:
            found.append(Assumption(s, s.lower, text))
        if s in narrowed:
            found.append(Assumption(-s, -s.upper, text))
    return found


def size_conditions(model: Model, assumed: Sequence[Assumption], runtime: str) -> list[str]:
    """Refuses a model for which the file would be wrong at a size that the model itself takes."""
    if gap := next((x for x in gaps(model) if not x.guard.is_traced), None):
        raise gap.refusal(f"{runtime} does not check that, so the file would be wrong there.")
    list(narrowed_ranges(model))  # it refuses a dynamic size that the guards pin
    checks = (node.op for node in model.graph.nodes if isinstance(node.op, Check | CheckFinite))
    needs = [x.message for x in model.graph.guards if not x.is_traced] + [x.message for x in checks]
    notes = {
        f"A call will fail in {runtime} unless these hold:": [x.text for x in assumed],
        f"{runtime} does not check these, and its answers may be wrong unless they hold:": needs,
    }
    told = ("\n  ".join([head, *dict.fromkeys(lines)]) for head, lines in notes.items() if lines)
    return [*model.notes, *told]


def references(model: Model, notes: list[str]) -> Iterator[Reference]:
    """For the example, a probe, and each size's extremes. `notes` gets what cannot be checked."""
    graph = model.graph
    yield (example := Reference(model, model.example, repeats=bool(graph.state)))
    # Another runtime cannot be asked which way a near tie went.
    if not any(deciders(graph)):
        for call in replace(example, varies=True, repeats=False).calls[1:2]:
            if not has_no_fixed_answer(graph, call.inputs):
                yield Reference(model, call.inputs, "on made-up inputs")
    for point in probe_points(model):
        reference = Reference(model, inputs_at(model, point), f"at {describe_point(point)}")
        # Many models, and many of those runtimes' kernels, take no empty input.
        if not all(x.numel() for x in reference.first_inputs):
            continue
        try:
            _ = reference.answers
        except ReferenceFails as failure:
            notes.append(f"{str(failure).splitlines()[0]} So that size was not checked.")
        else:
            yield reference
