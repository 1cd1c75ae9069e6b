"""ExecuTorch's `.pte` programs: writing, reading and checking them. This file imports no torch."""

import importlib.util

from castiron._errors import CompileError

BACKENDS = ("xnnpack", "portable", "qnn", "nxp")
INSTALL = "Run: pip install 'castiron[compile,executorch]'"


def has_executorch() -> bool:
    return importlib.util.find_spec("executorch") is not None


def require_executorch(job: str) -> None:
    if not has_executorch():
        raise CompileError(f"{job} needs executorch. {INSTALL}")
