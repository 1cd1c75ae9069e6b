"""The engines, and the routes by which a model reaches each.

An engine's library is imported only inside its functions, so a process holds just the one it runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.engines import castiron, executorch, mnn, ncnn, onnxruntime, openvino

OURS = "castiron"

Loader = Callable[[Path, int], Callable[..., Any]]
"""From a file and a thread count to a function that takes NumPy arrays and returns them."""


@dataclass(frozen=True)
class Format:
    name: str
    file: str
    convert: Callable[..., None]
    """Writes `file` into a folder, from a module and example arguments, or from a source's file."""
    packages: tuple[str, ...]
    """The distributions whose versions decide what `convert` writes."""
    imports: tuple[str, ...] = ()
    """Modules to import before a conversion is timed."""
    source: "Format | None" = None


@dataclass(frozen=True)
class Engine:
    title: str
    load: Loader
    formats: tuple[Format, ...] = ()
    """A peer is timed on each, and credited with the fastest."""
    caches: bool = False
    """Whether `load` takes a `cache` folder, in which it leaves work for the next process."""


PTE = Format("pte", "model.pte", executorch.convert, ("executorch",), executorch.IMPORTS)
ONNX = Format("onnx", "model.onnx", onnxruntime.convert, ("onnx", "onnxscript"))
OPENVINO_IR = Format("ir", "model.xml", openvino.convert, ("openvino",))
PNNX = Format("pnnx", "model.ncnn.param", ncnn.convert, ("pnnx",))
MNN = Format("mnn", "model.mnn", mnn.convert, ("mnn", *ONNX.packages), source=ONNX)

ENGINES: dict[str, Engine] = {
    "executorch": Engine("ExecuTorch + XNNPACK", executorch.load, (PTE,)),
    "onnxruntime": Engine("ONNX Runtime", onnxruntime.load, (ONNX,), caches=True),
    "openvino": Engine("OpenVINO", openvino.load, (OPENVINO_IR, ONNX), caches=True),
    "ncnn": Engine("ncnn", ncnn.load, (PNNX,)),
    "mnn": Engine("MNN", mnn.load, (MNN,)),
    OURS: Engine("castiron", castiron.load),
}
