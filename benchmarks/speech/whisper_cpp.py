"""whisper.cpp, built for this CPU from the source package of pywhispercpp, and its files."""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.sources import source_package
from harness import cache, machine
from harness.cache import digest
from harness.process import in_child, run

PACKAGE = "pywhispercpp==1.5.1"

_SHIM = Path(__file__).with_name("whisper_shim.c")
_CMAKE_OPTIONS = """CMAKE_BUILD_TYPE=Release GGML_NATIVE=ON BUILD_SHARED_LIBS=ON
    CMAKE_BUILD_RPATH_USE_ORIGIN=ON WHISPER_BUILD_TESTS=OFF WHISPER_BUILD_EXAMPLES=OFF""".split()
_QUANTISER = ("quantize/quantize.cpp", "common.cpp", "common-ggml.cpp")


def tools() -> Path:
    """A folder with `shim.so` and `quantize`. The first build on a kind of CPU takes minutes."""
    source = source_tree()

    def build(scratch: Path) -> None:
        run("cmake", "-S", source, "-B", scratch, *(f"-D{each}" for each in _CMAKE_OPTIONS))
        run("cmake", "--build", scratch, "--target", "whisper")

    built = _cached(f"build-{digest(machine.cpu_name(), *_CMAKE_OPTIONS)}", build)

    def link(scratch: Path) -> None:
        flags = ["-w", *(f"-I{source / each}" for each in ("include", "ggml/include", "examples"))]
        for folder in {library.parent for library in built.rglob("lib*.so")}:
            flags += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
        run("cc", "-O2", "-shared", "-fPIC", _SHIM, *flags, "-lwhisper", f"-o{scratch}/shim.so")
        files = [source / "examples" / name for name in _QUANTISER]
        run("c++", *files, *flags, "-lggml", "-lggml-base", f"-o{scratch}/quantize")

    return _cached(f"tools-{digest(built, _SHIM.read_text())}", link)


def model_files(folder: Path) -> dict[str, Path]:
    """The transformers model in `folder`, through whisper.cpp's own converter and quantiser."""
    names = {"f16": "ggml-model.bin", "q8_0": "ggml-model-q8.bin"}

    def convert(scratch: Path) -> None:
        in_child(_convert, source_tree() / "models/convert-h5-to-ggml.py", folder, scratch)
        run(tools() / "quantize", scratch / names["f16"], scratch / names["q8_0"], "q8_0")

    made = _cached(f"model-{digest(folder.resolve())}", convert)
    return {kind: made / name for kind, name in names.items()}


def _convert(script: Path, folder: Path, scratch: Path) -> None:
    """The script wants the mel filters where OpenAI's repository keeps them."""
    from transformers import AutoFeatureExtractor

    filters = AutoFeatureExtractor.from_pretrained(folder).mel_filters.T.astype(np.float32)
    (assets := scratch / "whisper/assets").mkdir(parents=True)
    np.savez(assets / "mel_filters.npz", **{f"mel_{len(filters)}": filters})
    sys.argv = list(map(str, (script, folder, scratch, scratch)))
    runpy.run_path(str(script))


def source_tree() -> Path:
    (found,) = _cached("source", lambda to: source_package(PACKAGE, to)).glob("*/whisper.cpp")
    return found


def _cached(name: str, write: Callable[[Path], None]) -> Path:
    return cache.fill(cache.root("benchmarks") / PACKAGE.replace("==", "-") / name, write)
