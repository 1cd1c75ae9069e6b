"""ExecuTorch's `.pte` programs: writing, reading and checking them. This file imports no torch."""

import importlib.util

from castiron._support.distribution import install_hint
from castiron._support.errors import CompileError

BACKENDS = ("xnnpack", "portable", "qnn", "nxp")


def has_executorch() -> bool:
    return importlib.util.find_spec("executorch") is not None


def require_executorch(job: str) -> None:
    if not has_executorch():
        raise CompileError(f"{job} needs executorch. {how_to_install()}")


def how_to_install() -> str:
    return install_hint("compile", "executorch")
