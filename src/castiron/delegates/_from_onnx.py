"""The base of delegates that compile a region's ONNX."""

from dataclasses import dataclass

from castiron._dtypes import DType
from castiron._errors import CompileError
from castiron._onnx_packages import require_onnx
from castiron.delegates._interface import Delegate
from castiron.delegates._region import Region


@dataclass(frozen=True, kw_only=True)
class FromOnnx(Delegate):
    precision: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision not in ("float32", "float16"):
            raise CompileError(
                f"A delegate's precision is float32 or float16; got {self.precision!r}."
            )

    @property
    def is_exact(self) -> bool:
        return self.precision == "float32"

    def refusal(self, layer: Region) -> str | None:
        require_onnx(f"The delegate {self.name!r}")
        from castiron._export.onnx.model import translate

        graph = layer._graph
        if any(value.dtype == DType.bfloat16 for value in graph.users):
            return "it takes no bfloat16"
        reasons = [what.partition(": ")[2] for what in translate(graph)[1]]
        return (reasons[0] or "ONNX has no such operator") if reasons else None
