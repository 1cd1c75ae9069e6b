"""The process that holds ExecuTorch's runtime, so that a crash there is only a message here.

It reads a pickled function and arguments from the file that it is given, and puts the result there.
"""

import contextlib
import importlib
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from castiron._support.child_process import start_stage

STAGE = "castiron is "  # starts a line on stderr that says what the runtime is about to do


@dataclass(frozen=True)
class Installed:
    operators: frozenset[str]
    backends: frozenset[str]


@dataclass(frozen=True)
class Session:
    """Calls of one method, from its initial state."""

    method: str
    calls: Sequence[Sequence[Any]]


def installed() -> Installed:
    runtime = _runtime()
    backends = filter(runtime._is_available, runtime._get_registered_backend_names())
    return Installed(frozenset(runtime._get_operator_names()), frozenset(backends))


def run(path: str, sessions: Sequence[Session], with_castiron: bool) -> list[list[list[Any]]]:
    runtime, results = _runtime(), []
    if with_castiron:
        from castiron._interop.pte.backend_library import load_backend

        load_backend()
    for session in sessions:
        _announce("loading the program")
        program = runtime._load_program(
            path, program_verification=runtime.Verification.InternalConsistency
        )
        _announce(f"loading the method {session.method!r}")
        method = program.load_method(session.method)
        _announce(f"running the method {session.method!r}")
        results.append([list(method(list(inputs))) for inputs in session.calls])
    return results


def _runtime() -> Any:
    """`executorch.runtime` wraps this module, and takes seconds to import the compiler too."""
    importlib.import_module("torch")
    runtime = importlib.import_module("executorch.extension.pybindings._C")
    with contextlib.suppress(ImportError):
        importlib.import_module("executorch.kernels.quantized")
    return runtime


def _announce(stage: str) -> None:
    start_stage()
    os.write(2, f"\n{STAGE}{stage}\n".encode())


def main(path: str) -> None:
    file = Path(path)
    _announce("starting")
    function, arguments = pickle.loads(file.read_bytes())
    file.write_bytes(pickle.dumps(function(*arguments)))
