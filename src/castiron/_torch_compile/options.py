"""What `torch.compile(options={...})` may say."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from castiron._backends.cpu import targets
from castiron._quantise.recipe import CALIBRATED, Recipe, is_inside
from castiron._runtime.library import MAX_THREADS
from castiron._support.errors import CompileError
from castiron.delegates._interface import resolve


@dataclass(frozen=True)
class Options:
    """Those of `castiron.compile` that make sense for part of a model, and `load`'s threads."""

    target: str | Sequence[str] = "native"
    precision: str = "float32"
    quantize: str | None = None
    keep_float: Sequence[str] = ()
    delegates: Sequence[Any] = ()
    strict_math: bool = False
    verify: bool = True
    threads: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        if given.get("quantize") in CALIBRATED or "calibration" in given:
            raise CompileError(
                "torch.compile gives castiron parts of a model, which cannot be calibrated. Use "
                "int8-dynamic, w8 or w4, or give the whole model to castiron.compile."
            )
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise CompileError(
                f"The castiron backend has no option {unknown[0]!r}. It takes: {', '.join(names)}."
            )
        options = cls(**given)
        options._check()
        return options

    def for_modules(self, modules: Collection[str]) -> "Options":
        """A region holds only some of the modules that `keep_float` names."""
        paths = [x for x in self.keep_float if any(is_inside(module, x) for module in modules)]
        return replace(self, keep_float=paths)

    @property
    def target_here(self) -> str:
        """A region never leaves this machine, so it needs no other build."""
        return next(filter(targets.runs_here, targets.resolve(self.target))).name

    def unquantised(self) -> "Options":
        kept = () if self.precision == "float32" else self.keep_float
        return replace(self, quantize=None, keep_float=kept)

    def _check(self) -> None:
        Recipe(self.quantize, self.precision, keep_float=self.keep_float)
        resolve(self.delegates)
        if not any(map(targets.runs_here, targets.resolve(self.target))):
            raise CompileError(f"This CPU cannot run the target {self.target!r}. Leave it out.")
        threads = self.threads
        if threads is not None and not (type(threads) is int and 1 <= threads <= MAX_THREADS):
            raise CompileError(f"threads is a number from 1 to {MAX_THREADS}; got {threads!r}.")
