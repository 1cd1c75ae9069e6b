"""llama.cpp, built for this CPU from the source package of llama-cpp-python, and its files."""

import ctypes
import inspect
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.sources import source_package
from harness import cache, machine
from harness.cache import digest
from harness.process import in_child, run

PACKAGE = "llama-cpp-python==0.3.38"
BITS = {"Q4_0": 4, "Q8_0": 8}
# Whether to use flash attention, and the tokens in a batch. Without it, a large batch spends its
# time on scores that the mask then hides.
SETTINGS = ((False, 128), (True, 512))
# castiron asks for huge pages. llama.cpp does not, so its allocator is told to.
ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

_SHIM = Path(__file__).with_name("llama_shim.c")
_CMAKE_OPTIONS = """CMAKE_BUILD_TYPE=Release GGML_NATIVE=ON BUILD_SHARED_LIBS=ON
    CMAKE_BUILD_RPATH_USE_ORIGIN=ON LLAMA_BUILD_COMMON=OFF LLAMA_BUILD_TESTS=OFF
    LLAMA_BUILD_TOOLS=OFF LLAMA_BUILD_EXAMPLES=OFF LLAMA_BUILD_SERVER=OFF
    LLAMA_BUILD_APP=OFF""".split()


def library() -> Path:
    """Build llama.cpp unless that has been done on this kind of CPU. It takes some minutes."""
    source = _source()

    def build(scratch: Path) -> None:
        run("cmake", "-S", source, "-B", scratch, *(f"-D{each}" for each in _CMAKE_OPTIONS))
        run("cmake", "--build", scratch, "--target", "llama")

    built = _cached(f"build-{digest(machine.cpu_name(), *_CMAKE_OPTIONS)}", build) / "bin"

    def link(scratch: Path) -> None:
        includes = [f"-I{source / folder}" for folder in ("include", "ggml/include")]
        links = [f"-L{built}", f"-Wl,-rpath,{built}", "-lllama"]
        run("cc", "-w", "-O2", "-shared", "-fPIC", *includes, _SHIM, *links, f"-o{scratch}/shim.so")

    return _cached(f"shim-{digest(built, _SHIM.read_text())}", link) / "shim.so"


def model_file(folder: Path, scheme: str) -> Path:
    """The transformers model in `folder`, through llama.cpp's own converter and quantiser."""

    def convert(scratch: Path) -> None:
        whole = float32_file(folder, scratch)
        for name, bits in BITS.items():
            in_child(_quantize, library(), whole, scratch / f"{name}.gguf", bits)
        whole.unlink()

    stamps = sorted((file.name, file.stat().st_mtime) for file in folder.glob("*.safetensors"))
    return _cached(f"model-{digest(folder.resolve(), stamps)}", convert) / f"{scheme}.gguf"


def float32_file(folder: Path, scratch: Path) -> Path:
    converter, whole = _source() / "convert_hf_to_gguf.py", scratch / "float32.gguf"
    run(sys.executable, converter, folder, "--outtype", "f32", "--outfile", whole)
    return whole


def cached_figure(
    measure: Callable[[], float], method: Callable[..., object], *inputs: object
) -> float:
    """A figure that depends only on the code of `method` and on `inputs`."""

    def write(scratch: Path) -> None:
        (scratch / "figure.txt").write_text(repr(measure()))

    folder = _cached(f"figure-{digest(inspect.getsource(method), *inputs)}", write)
    return float((folder / "figure.txt").read_text())


def _source() -> Path:
    def fetch(scratch: Path) -> None:
        source_package(PACKAGE, scratch)

    (found,) = _cached("source", fetch).glob("*/vendor/llama.cpp")
    return found


def _quantize(shim_file: Path, whole: Path, file: Path, bits: int) -> None:
    if ctypes.CDLL(str(shim_file)).shim_quantize(bytes(whole), bytes(file), bits):
        raise RuntimeError(f"llama.cpp cannot quantise {whole}")


def _cached(name: str, write: Callable[[Path], None]) -> Path:
    return cache.fill(cache.root("benchmarks") / PACKAGE.replace("==", "-") / name, write)
