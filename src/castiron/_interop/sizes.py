"""The dynamic sizes of a file for another runtime, which cannot refuse a call as castiron does."""

from collections.abc import Iterator
from dataclasses import replace

from castiron._frontends.torch.size_coverage import gaps
from castiron._ir.dynamic import Check
from castiron._reference.model import Model
from castiron._verify.probes import describe_point, inputs_at, narrowed_ranges, probe_points
from castiron._verify.reference import Reference, ReferenceFails
from castiron._verify.ties import deciders, has_no_fixed_answer


def unchecked_conditions(model: Model, runtime: str) -> list[str]:
    """Refuses a model for which the file would be wrong at a size that the model itself takes."""
    if gap := next(gaps(model), None):
        raise gap.refusal(f"{runtime} cannot refuse a call, so the file would be wrong there.")
    list(narrowed_ranges(model))  # it refuses a dynamic size that the guards pin
    checks = (node.op for node in model.graph.nodes if isinstance(node.op, Check))
    messages = [guard.message for guard in model.graph.guards] + [op.message for op in checks]
    lines = [f"{runtime} cannot refuse a call, so its answers may be wrong unless these hold:"]
    return ["\n  ".join([*lines, *dict.fromkeys(messages)])] if messages else []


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
