"""Compile a PyTorch model ahead of time into one file of native code and weights."""

from castiron import delegates, llm
from castiron._compile import compile
from castiron._errors import CompileError, Error, InputError, LoadError, RunError, VerifyError
from castiron._export import export
from castiron._program import Program, load
from castiron._verification import verify

__all__ = [
    "CompileError",
    "Error",
    "InputError",
    "LoadError",
    "Program",
    "RunError",
    "VerifyError",
    "compile",
    "delegates",
    "export",
    "llm",
    "load",
    "verify",
]
