"""`castiron.export(..., to="c")`."""

import os
import re
from collections.abc import Sequence

from castiron._backends.cpu import targets
from castiron._backends.cpu.codegen import Code
from castiron._driver.job import Request, started
from castiron._driver.pipeline import run
from castiron._interop.c.files import files
from castiron._interop.c.folder import check_replaceable, write_folder
from castiron._interop.c.text import word
from castiron._runtime.program import describe
from castiron._support.errors import CompileError

# As text they are up to four times as long, and clang reads no file past 2 GiB.
MOST_WEIGHT_BYTES = 500 << 20


def export_c(request: Request, path: str | os.PathLike[str], name: str | None) -> None:
    target, name = _target(request.target), _name(name, path)
    check_replaceable(path)
    generated: list[Code] = []  # the last is the one that passed the check

    def keep(code: Code) -> None:
        if (size := code.weights.size + code.state.size) > MOST_WEIGHT_BYTES:
            raise CompileError(
                f"The packed weights and state take {size >> 20} MiB, and C source can hold "
                f"{MOST_WEIGHT_BYTES >> 20}. Compile the model into a .iron file instead."
            )
        generated[:] = [code]

    is_foreign = not targets.runs_here(target)
    checked = target.emulated_on(targets.native()) if is_foreign else target
    with started(request) as job:
        methods = describe(run(job, [checked], keep)).methods
        write_folder(path, files(name, methods, generated[0], target))
        if is_foreign and request.verify:
            job.notes.append(
                f"This CPU cannot run {target.name} code, so the same C was built for this CPU "
                "and checked."
            )


def _target(names: str | Sequence[str]) -> targets.Target:
    names = [names] if isinstance(names, str) else list(names)
    if len(names) > 1:
        raise CompileError("C is exported for one target. Export each into a folder of its own.")
    if names == [targets.WASM32.name]:
        return targets.WASM32
    try:
        return targets.resolve(names)[0]
    except CompileError as error:
        raise CompileError(f"{error} C can be exported for wasm32 too.") from None


def _name(given: str | None, path: str | os.PathLike[str]) -> str:
    if given is None:
        name = word(os.path.basename(os.path.abspath(path)))
        return name if name[:1].isalpha() else word(f"model {name}")
    if not re.fullmatch("[A-Za-z](_?[A-Za-z0-9]){0,63}", given):
        raise CompileError(
            f"The name {given!r} cannot start C identifiers. Use up to 64 ASCII letters and "
            "digits, a letter first, with single underscores between them, as in my_model."
        )
    return given
