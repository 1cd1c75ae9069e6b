"""Compile a PyTorch model ahead of time into one file of native code and weights."""

from castiron._errors import CompileError, Error, InputError, LoadError, RunError, VerifyError

__all__ = ["CompileError", "Error", "InputError", "LoadError", "RunError", "VerifyError"]
