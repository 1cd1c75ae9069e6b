"""`castiron.export(..., to="c")`."""

import os
import re
from collections.abc import Sequence

from castiron._backends.cpu import targets
from castiron._backends.cpu.codegen import Code
from castiron._driver.hub_text import with_own_scheme
from castiron._driver.job import Request, started
from castiron._driver.pipeline import run
from castiron._interop.c.files import files
from castiron._interop.c.folder import check_replaceable, write_folder
from castiron._interop.c.text import word
from castiron._runtime.program import describe
from castiron._support.errors import CompileError

# As text they are up to four times as long, and clang reads no file past 2 GiB.
MOST_WEIGHT_BYTES = 500 << 20
_MOST_BYTES_IN_32_BITS = 2 << 30  # of one object, as the model's memory is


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
        if target.name in targets.EXPORT_ONLY:
            _check_fits_32_bits(code, target)
        generated[:] = [code]

    is_foreign = not targets.runs_here(target)
    checked = target.emulated_on(targets.native()) if is_foreign else target
    with started(with_own_scheme(request)) as job:
        # Weights that are constants can stay in a device's flash.
        file = describe(run(job, [checked], keep, packs_at_load=False))
        kept = file.bundle.builds[0].target.split("+")  # those that are used, and passed the check
        if not all(x.name in kept for x in target.extensions):
            target = target.extended(x for x in target.extensions if x.name in kept)
        write_folder(path, files(name, file.methods, generated[0], target))
        if is_foreign and request.verify:
            job.notes.append(
                f"This CPU cannot run {target.name} code, so the same C was built for this CPU "
                "and checked."
            )
        if request.strict_math and target is targets.ARMV7:
            job.notes.append("NEON on 32-bit Arm flushes denormals to zero, even with strict_math.")


def _check_fits_32_bits(code: Code, target: targets.Target) -> None:
    size = code.state.size + max(x.arena_bytes + x.scratch_bytes for x in code.routines)
    if size >= _MOST_BYTES_IN_32_BITS:
        raise CompileError(
            f"The model needs {size >> 20} MiB to work in, and {target.name} can address "
            f"{_MOST_BYTES_IN_32_BITS >> 20}. Use smaller inputs, or lower bounds for their sizes."
        )


def _target(names: str | Sequence[str]) -> targets.Target:
    names = [names] if isinstance(names, str) else list(names)
    if len(names) > 1:
        raise CompileError("C is exported for one target. Export each into a folder of its own.")
    if names and names[0] in targets.EXPORT_ONLY:
        return targets.EXPORT_ONLY[names[0]]
    try:
        return targets.resolve(names)[0]
    except CompileError as error:
        raise CompileError(f"{error} C can be exported for wasm32 and armv7 too.") from None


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
