"""What the user asked for, below float32."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from castiron._support.errors import CompileError

SCHEMES = ("int8", "int8-dynamic", "w8", "w4", "16a4w")
PRECISIONS = ("float32", "bfloat16", "float16")
CALIBRATED = ("int8", "16a4w")


@dataclass(frozen=True)
class Recipe:
    quantize: str | None = None
    precision: str = "float32"
    calibration: Any = None
    keep_float: Sequence[str] = ()
    rounds_tables: bool = False  # under int8-dynamic, as w8 does
    halves_exact_weights: bool = False  # in float32, on a CPU

    def __post_init__(self) -> None:
        if self.quantize is not None and self.quantize not in SCHEMES:
            raise CompileError(
                f"There is no scheme {self.quantize!r}. Choose from: {', '.join(SCHEMES)}."
            )
        if self.precision not in PRECISIONS:
            raise CompileError(
                f"There is no precision {self.precision!r}. Choose from: {', '.join(PRECISIONS)}."
            )
        if self.quantize in CALIBRATED and self.calibration is None:
            raise CompileError(
                f"{self.quantize} needs calibration data: some dozens of real inputs, as "
                "calibration=[(x,), ...] or --calibration data.npz."
            )
        if self.quantize not in CALIBRATED and self.calibration is not None:
            raise CompileError(f"Calibration data is only for {' and '.join(CALIBRATED)}.")
        paths = self.keep_float
        is_list = isinstance(paths, Collection) and not isinstance(paths, str)
        if not is_list or not all(isinstance(path, str) and path for path in paths):
            raise CompileError("keep_float is a list of module paths, as ['head', 'layer1.0'].")
        if paths and self.is_exact:
            raise CompileError("keep_float needs quantize or precision: all is float32 already.")

    @property
    def is_exact(self) -> bool:
        return self.quantize is None and self.precision == "float32"

    @property
    def name(self) -> str:
        return " with ".join(x for x in (self.quantize, self.precision) if x and x != "float32")

    def suits_no_layer(self) -> CompileError:
        return CompileError(
            f"{self.name} suits no layer of this model, or keep_float names them all. "
            "int8-dynamic, w8 and w4 are for linear and recurrent layers, and int8 takes "
            "convolutions too. The layers must be in float32, and outside any branch or loop."
        )

    def keeps_float(self, module: str) -> bool:
        return any(is_inside(module, path) for path in self.keep_float)

    def check_paths(self, modules: Iterable[str]) -> None:
        modules = sorted(set(modules))
        for path in self.keep_float:
            if not any(is_inside(module, path) for module in modules):
                near = difflib.get_close_matches(path, modules, cutoff=0)
                raise CompileError(
                    f"keep_float names {path!r}, but no layer of the model is in that module. "
                    f"The nearest are: {', '.join(map(repr, near))}."
                )


def is_inside(module: str, path: str) -> bool:
    return module == path or module.startswith(f"{path}.")
