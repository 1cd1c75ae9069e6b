"""What the delegates that compile a region's ONNX share."""

from dataclasses import dataclass

from castiron._support.dtypes import DType
from castiron._support.onnx_packages import require_onnx
from castiron.delegates._interface import Delegate
from castiron.delegates._region import Region, check_precision


@dataclass(frozen=True, kw_only=True)
class FromOnnx(Delegate):
    precision: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_precision(self.precision)

    @property
    def is_exact(self) -> bool:
        return self.precision == "float32"

    def refusal(self, layer: Region) -> str | None:
        return onnx_refusal(self.name, layer)


def onnx_refusal(name: str, layer: Region) -> str | None:
    require_onnx(f"The delegate {name!r}")
    from castiron._interop.onnx.model import translate

    graph = layer._graph
    if any(value.dtype == DType.bfloat16 for value in graph.users):
        return "it takes no bfloat16"
    reasons = [what.partition(": ")[2] for what in translate(graph)[1]]
    return (reasons[0] or "ONNX has no such operator") if reasons else None
