"""Compile a PyTorch model ahead of time into one file of native code and weights."""

import importlib
from typing import TYPE_CHECKING

from castiron._driver.compile import compile
from castiron._driver.export import export
from castiron._driver.verify import verify
from castiron._runtime.program import Program, load
from castiron._support.errors import (
    Cancelled,
    CompileError,
    Error,
    InputError,
    InternalError,
    LoadError,
    RunError,
    VerifyError,
)

if TYPE_CHECKING:
    from castiron import delegates, llm, speech, ultralytics, vision
else:

    def __getattr__(name):
        """A process that only runs a model should not wait for these to be imported."""
        if name in ("delegates", "executorch", "llm", "speech", "ultralytics", "vision"):
            return importlib.import_module(f"castiron.{name}")
        raise AttributeError(f"module 'castiron' has no attribute {name!r}")


__all__ = [
    "Cancelled",
    "CompileError",
    "Error",
    "InputError",
    "InternalError",
    "LoadError",
    "Program",
    "RunError",
    "VerifyError",
    "compile",
    "delegates",
    "export",
    "llm",
    "load",
    "speech",
    "ultralytics",
    "verify",
    "vision",
]
