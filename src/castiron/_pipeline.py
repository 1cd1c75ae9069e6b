"""The way through the compiler, stage by stage."""

import contextlib
import importlib.metadata
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from tqdm import tqdm

from castiron._backend import build
from castiron._capture import capture
from castiron._capture.interpreter import fold_constants
from castiron._capture.sources import open_source, quiet_torch
from castiron._container.bundle import Bundle
from castiron._debug import Dump
from castiron._graph.graph import Graph
from castiron._passes import PASSES
from castiron._program import Program, from_bundle
from castiron._schedule.scheduler import Options
from castiron._toolchain import targets
from castiron._verify import Reference

_log = logging.getLogger("castiron")


@dataclass(frozen=True)
class Request:
    """The arguments of `castiron.compile`."""

    source: Any
    args: Sequence[Any] | None
    kwargs: Mapping[str, Any] | None
    outputs: Sequence[str] | None
    target: str | Sequence[str]
    strict_math: bool
    verify: bool


def run(request: Request) -> Program:
    chosen = targets.resolve(request.target)
    dump = Dump(os.environ.get("CASTIRON_DUMP"))
    with _progress() as report, quiet_torch():
        report("exporting")
        source = open_source(request.source, request.args, request.kwargs)
        dump.stage("exported", source.program.graph)
        report("reading the graph")
        captured = capture(source, request.outputs)
        graph = optimise(captured.graph, dump)
        producer = f"castiron {importlib.metadata.version('castiron')}, torch {torch.__version__}"

        def bundle(target: targets.Target, dump: Dump) -> Bundle:
            built, state = build(graph, Options(target, request.strict_math), dump, report)
            return Bundle((captured.method("forward"),), (built,), state, producer)

        bundles = [bundle(target, dump) for target in chosen]
        program = from_bundle(replace(bundles[0], builds=tuple(b.builds[0] for b in bundles)))
        if not request.verify:
            return program

        reference = Reference(captured, source.example)
        for target, alone in zip(chosen, bundles, strict=True):
            if not targets.runs_here(target):
                alone = bundle(target.carried_by(targets.native()), Dump())
            report("checking against PyTorch")
            reference.check(program if alone is bundles[0] else from_bundle(alone))

    for target in chosen:
        if not targets.runs_here(target):
            _log.warning(
                "This CPU cannot run %s code, so the same plan was built for this CPU and checked.",
                target.name,
            )
    return program


def optimise(graph: Graph, dump: Dump) -> Graph:
    dump.stage("captured", graph)
    for transform in (*PASSES, fold_constants):
        graph = transform(graph)
        dump.stage(transform.__name__, graph)
    return graph


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], object]]:
    """One line on stderr that says what is happening, if stderr is a terminal."""
    with tqdm(disable=None, leave=False, bar_format="castiron: {desc} [{elapsed}]") as line:
        yield line.set_description_str
