"""The files of an export to C: the generated code, its weights, and the headers that it needs."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from castiron._backends.cpu import targets
from castiron._backends.cpu.codegen import Code
from castiron._backends.cpu.toolchain import errata
from castiron._backends.cpu.toolchain.clang import unfit_for_avx512
from castiron._format.bundle import Blob, Method
from castiron._interop.c.interface import Interface
from castiron._interop.c.text import quoted

_PACKAGE = Path(__file__).parents[2]
_LINE_BYTES = 1024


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
