"""`castiron.export(..., to="web")`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from castiron._backends.cpu import build, targets
from castiron._backends.cpu.codegen import Code
from castiron._backends.cpu.targets import WASM32, WASM32_RELAXED, Options
from castiron._driver.job import Job, Request, started
from castiron._driver.pipeline import rebuilt, run
from castiron._format.bundle import Bundle
from castiron._interop.c.folder import check_replaceable, write_folder
from castiron._interop.web.description import check_fits
from castiron._interop.web.files import files
from castiron._interop.web.node import OLDEST, InNode, find_node, started_node
from castiron._reference.model import Model
from castiron._runtime.program import Program, describe, from_bundle
from castiron._support.errors import CompileError, VerifyError
from castiron._verify.verifier import Verifier

_TARGETS = (WASM32_RELAXED, WASM32)


def export_web(request: Request, path: str | os.PathLike[str]) -> None:
    """The C is first built and checked for this CPU, where a fault can be traced to its layer."""
    _check_target(request.target)
    check_replaceable(path)
    generated: list[Code] = []
    linked: list[Bundle] = []  # the last of each is the one that passed the checks

    def keep(code: Code) -> None:
        check_fits(code)
        generated[:] = [code]

    def link(twin: Bundle, verifiers: Mapping[str, Verifier]) -> None:
        options = [Options(target, twin.builds[0].strict_math) for target in _TARGETS]
        builds = tuple(build.link(generated[0], each, job.progress) for each in options)
        linked[:] = [
            replace(twin, builds=builds, attachments=job.attachments | {**twin.attachments})
        ]
        if verifiers:
            _check_in_node(job, linked[0], options, verifiers)

    with started(request) as job:
        first = WASM32.emulated_on(targets.native()) if request.verify else WASM32
        run(job, [first], keep, link)
        write_folder(path, files(linked[0], Path(path)))


def _check_target(names: str | Sequence[str]) -> None:
    for name in names if isinstance(names, list | tuple) else [names]:
        if name not in ("native", WASM32.name):
            raise CompileError(
                f"An export for the web is WebAssembly, for any CPU. Drop the target {name!r}."
            )


def _check_in_node(
    job: Job, bundle: Bundle, builds: Sequence[Options], verifiers: Mapping[str, Verifier]
) -> None:
    if not (node := find_node()):
        job.notes.append(
            f"There is no node {OLDEST} or newer to run the WebAssembly, so only the same C was "
            "checked, built for this CPU."
        )
        return
    for options, each in zip(builds, bundle.builds, strict=True):
        job.progress(f"checking {each.target} in node")
        try:
            has_run = _check_build(node, replace(bundle, builds=(each,)), options, verifiers)
        except VerifyError as failure:
            where = f"The C passed on this CPU, but not as WebAssembly ({each.target}) in node."
            raise VerifyError(f"{where}\n{failure}") from failure
        if not has_run:
            job.notes.append("This node cannot run the relaxed build, so it checked the other.")


def _check_build(
    node: str, bundle: Bundle, options: Options, verifiers: Mapping[str, Verifier]
) -> bool:
    """Raises VerifyError, or returns whether node could run it."""
    with contextlib.ExitStack() as processes:

        def rebuild(model: Model) -> Program:
            program = rebuilt(options, model)
            running = processes.enter_context(started_node(node, describe(program).bundle))
            return InNode(program, running)

        running = processes.enter_context(started_node(node, bundle))
        if running.can_run:
            program = InNode(from_bundle(bundle), running)
            for name, verifier in verifiers.items():
                verifier.check_results(program.method(name), rebuild)
        return running.can_run
