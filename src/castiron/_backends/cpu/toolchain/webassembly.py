"""Compiles generated C into a WebAssembly module that imports only its memory."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from castiron._backends.cpu.targets import Target
from castiron._backends.cpu.toolchain import maths
from castiron._backends.cpu.toolchain.clang import (
    FLAGS,
    INCLUDES,
    OUR_CLANG,
    compile_object,
    make_all,
)
from castiron._backends.cpu.toolchain.commands import ZIG, run, scratch_folder, write_objects
from castiron._support.errors import CompileError

MODULE_BYTES = 4 << 20  # the start of the memory, which holds the module's own data

_RUNTIME = INCLUDES[1]
_LINKING = f"""--no-entry --strip-all --import-memory --shared-memory --export=__stack_pointer
    --initial-memory={MODULE_BYTES} --max-memory={1 << 32}""".split()


def compile_command(target: Target) -> list[str]:
    """`CC` has no say: a clang of another age numbers or fuses relaxed instructions otherwise."""
    flags = [flag for flag in FLAGS if flag != "-fPIC"]
    includes = [f"-I{folder}" for folder in INCLUDES]
    features = ["-matomics", "-mbulk-memory", "-mmutable-globals", "-mnontrapping-fptoint"]
    return [*OUR_CLANG, "--target=wasm32", *features, *target.flags, *flags, *includes]


def build_image(
    sources: Mapping[str, str], target: Target, advance: Callable[[int, int], None]
) -> bytes:
    """`advance` hears how many of the files are done."""
    command = compile_command(target)
    hosted = [*command, "-fhosted", *(f"-isystem{x}" for x in maths.WASM_HEADERS)]
    jobs = [(command, text) for text in sources.values()]
    jobs += [(hosted, (_RUNTIME / x).read_text("utf-8")) for x in ("web/steps.c", "hash.c")]
    objects = make_all([functools.partial(compile_object, *job) for job in jobs], advance)
    try:
        return _link(objects)
    except CompileError as error:
        if "undefined" not in str(error):
            raise
    return _link([*objects, *make_all(maths.wasm_recipes(), advance)])


def _link(objects: list[bytes]) -> bytes:
    with scratch_folder() as folder:
        inputs = write_objects(folder, objects)
        run([str(ZIG), "wasm-ld", *_LINKING, inputs, "-o", "model.wasm"], folder=folder)
        return Path(folder, "model.wasm").read_bytes()
