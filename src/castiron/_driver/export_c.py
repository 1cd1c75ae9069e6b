"""Exports the scheduled program as C source, weights included."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from castiron._backends.cpu import targets
from castiron._backends.cpu.codegen import Code
from castiron._backends.cpu.toolchain import errata
from castiron._backends.cpu.toolchain.clang import unfit_for_avx512
from castiron._driver.pipeline import Request, run_for
from castiron._format.bundle import Blob, Method
from castiron._interop.c.folder import check_replaceable, write_folder
from castiron._interop.c.interface import Interface
from castiron._interop.c.text import quoted, word
from castiron._runtime.program import describe
from castiron._support.dump import Dump
from castiron._support.errors import CompileError

# As text they are up to four times as long, and clang reads no file past 2 GiB.
MOST_WEIGHT_BYTES = 500 << 20

_PACKAGE = Path(__file__).parent.parent
_LINE_BYTES = 1024

_log = logging.getLogger("castiron")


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

    dump = Dump(os.environ.get("CASTIRON_DUMP"))
    is_foreign = not targets.runs_here(target)
    checked = target.carried_by(targets.native()) if is_foreign else target
    methods = describe(run_for(request, [checked], dump, keep)).methods
    if is_foreign and request.verify:
        _log.warning(
            "This CPU cannot run %s code, so the same C was built for this CPU and checked.",
            target.name,
        )
    write_folder(path, files(name, methods, generated[0], target))


def files(
    name: str, methods: Sequence[Method], code: Code, target: targets.Target
) -> Iterator[tuple[str, Iterable[str]]]:
    """Each file's path in the folder, and its text in pieces."""
    interface, state = Interface(name, methods, code), _contents(code.state).rstrip(b"\0")
    yield f"{name}.h", [interface.header(target.name, _command(target))]
    yield f"src/{name}.c", [interface.source(len(state))]
    yield (
        f"src/{name}_weights.c",
        _arrays(packed_weights=_contents(code.weights), initial_state=state),
    )
    unfit = unfit_for_avx512(code.sources, target)
    for file, source in code.sources.items():
        text = f'#include "no_avx512.h"\n{source}\nRESTORE_AVX512\n' if file in unfit else source
        yield f"src/{name}_{file}", ['#include "prelude.h"\n', text]
    symbols = ("packed_weights", "initial_state", *code.symbols)
    renamings = (f"#define {symbol} castiron_{name}_{symbol}\n" for symbol in symbols)
    reason = "// Several models can link into one application.\n"
    yield "src/prelude.h", ['#include "portable.h"\n\n', reason, *renamings]
    for pattern in ("_runtime/call.h", "_backends/cpu/kernels/*.h", "_interop/c/*.h"):
        for header in sorted(_PACKAGE.glob(pattern)):
            yield f"src/{header.name}", [header.read_text(encoding="utf-8")]


def _command(target: targets.Target) -> str:
    if target is targets.WASM32:
        compiler = ["clang", "--target=wasm32-wasi", "-msimd128"]
    else:
        # C for `generic` is for any CPU, whichever wrote it.
        architecture = "" if target.name == "generic" else target.architecture
        linking = (f"-Wl,{flag}" for flag in errata.linker_flags(architecture))
        compiler = ["cc", *target.flags, *errata.compiler_flags(architecture), *linking]
    # No pragma silences GCC's note on how it passes wide vectors, which never cross a call here.
    return " ".join([*compiler, "-O2", "-Wno-psabi", "app.c", "FOLDER/src/*.c", "-lm"])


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


def _contents(blob: Blob) -> bytearray:
    contents = bytearray(blob.size)
    for offset, piece in blob.pieces:
        contents[offset : offset + piece.nbytes] = piece.tobytes()
    return contents


def _arrays(**arrays: bytearray) -> Iterator[str]:
    """Compilers read strings many times as fast as lists of numbers, and in less memory."""
    yield '#include "prelude.h"\n'
    for name, data in arrays.items():
        yield f"\n__attribute__((aligned(64))) const char {name}[] ="
        for start in range(0, max(len(data), 1), _LINE_BYTES):
            yield "\n" + quoted(bytes(data[start : start + _LINE_BYTES]))
        yield ";\n"
