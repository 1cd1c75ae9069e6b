"""Compile a PyTorch model ahead of time into one file of native code and weights."""

from castiron._compile import compile
from castiron._errors import CompileError, Error, InputError, LoadError, RunError, VerifyError
from castiron._program import Program, load

__all__ = [
    "CompileError",
    "Error",
    "InputError",
    "LoadError",
    "Program",
    "RunError",
    "VerifyError",
    "compile",
    "load",
]
