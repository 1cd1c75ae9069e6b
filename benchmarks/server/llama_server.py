"""llama.cpp's server, its files, and kernels for it that suit this CPU."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.language import llama_cpp
from benchmarks.speech import whisper_cpp
from harness import cache, machine
from harness.cache import digest
from harness.process import run

SETTINGS = (("--flash-attn", "on"), ("--flash-attn", "off"))

# As llama.cpp's own build has them.
_CMAKE_OPTIONS = """CMAKE_BUILD_TYPE=Release GGML_NATIVE=ON GGML_LLAMAFILE=ON BUILD_SHARED_LIBS=ON
    CMAKE_BUILD_RPATH_USE_ORIGIN=ON WHISPER_BUILD_TESTS=OFF WHISPER_BUILD_EXAMPLES=OFF""".split()


def native_kernels() -> dict[str, str]:
    """The environment in which conda-forge's build 9222, which has no AVX2, runs on a native ggml.

    whisper.cpp's source has the release of ggml that is nearest to that build's.
    """

    def build(scratch: Path) -> None:
        options = (f"-D{each}" for each in _CMAKE_OPTIONS)
        run("cmake", "-S", whisper_cpp.source_tree(), "-B", scratch, *options)
        run("cmake", "--build", scratch, "--target", "ggml")

    built = _cached(f"ggml-{digest(machine.cpu_name(), whisper_cpp.PACKAGE)}", build) / "ggml/src"
    names = ("ggml-base", "ggml-cpu", "ggml")
    return {"LD_PRELOAD": ":".join(str(built / f"lib{name}.so") for name in names)}


def model_file(server: Path, folder: Path, scheme: str) -> Path:
    """The transformers model in `folder`, through llama.cpp's own converter and quantiser."""

    def convert(scratch: Path) -> None:
        whole = llama_cpp.float32_file(folder, scratch)
        for name in llama_cpp.BITS:
            run(server.with_name("llama-quantize"), whole, scratch / f"{name}.gguf", name)
        whole.unlink()

    return _cached(f"model-{digest(folder.resolve())}", convert) / f"{scheme}.gguf"


def _cached(name: str, write: Callable[[Path], None]) -> Path:
    return cache.fill(cache.root("benchmarks") / "llama-server" / name, write)
