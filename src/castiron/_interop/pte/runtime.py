"""Asks ExecuTorch's runtime, in a child process, and puts its failures into words."""

import os
import pickle
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from castiron._interop.pte import child
from castiron._interop.pte.child import STAGE, Installed, Session
from castiron._interop.pte.contents import Method
from castiron._support.child_process import ending, run_main
from castiron._support.errors import VerifyError
from castiron._support.temporary import temporary_folder

OUR_BACKEND = "CastironBackend"

# By the numbers in ExecuTorch's error.h.
_MEANINGS = {
    0x01: "an internal error",
    0x02: "the runtime is in no state to do that",
    0x10: "something is not supported, often an input of another shape than the exported one",
    0x11: "something is not implemented",
    0x12: "an operator or a backend was given an argument that it does not take",
    0x13: "a value has the wrong type",
    0x14: "the runtime lacks an operator",
    0x20: "something was not found, often a backend",
    0x21: "memory ran out",
    0x22: "the file could not be read",
    0x23: "the program is damaged",
    0x24: "weights that are kept in a separate .ptd file are missing or damaged",
    0x25: "a resource ran out",
    0x30: "a backend cannot use what was compiled for it, on this machine or in this version",
    0x31: "a backend ran out of memory",
    0x32: "a backend lost its handle",
}
_CULPRITS = (
    (r"in operator (\S+): 0x", "in the operator {}"),
    (r"Init failed for backend (\w+)", "in the backend {}"),
    (r"CALL_DELEGATE execute failed at instruction (\d+)", "in the delegate at instruction {}"),
)
_LOG_LINE = re.compile(r"^\[(?!cpuinfo|threadpool)[\w.]+:\d+\] (?!arg \d+ with type)(.*)", re.M)
_MOST_LINES = 6


def lacking(methods: Sequence[Method]) -> tuple[list[str], list[str]]:
    """The operators and the backends that these need, and the installed runtime does not have."""
    have: Installed = _in_child(child.installed)
    operators = {name for method in methods for name in method.operators} - have.operators
    backends = {name for method in methods for name in method.delegates} - have.backends
    return sorted(operators), sorted(backends)


def run(
    path: str | os.PathLike[str], methods: Sequence[Method], sessions: Sequence[Session]
) -> list[list[list[Any]]]:
    """The results of each call of each session, or a VerifyError. `methods` are the file's."""
    used = [x for x in methods if any(x.name == session.method for session in sessions)]
    with_castiron = any(OUR_BACKEND in method.delegates for method in used)
    try:
        results: list[list[list[Any]]] = _in_child(
            child.run, os.fspath(path), sessions, with_castiron
        )
    except VerifyError as failure:
        if "while loading the method" not in str(failure):
            raise
        operators, backends = lacking(used)
        missing = [*operators, *(name for name in backends if name != OUR_BACKEND)]
        if not missing:
            raise
        raise VerifyError(
            f"ExecuTorch's runtime cannot load the program, because it lacks {', '.join(missing)}. "
            "Only a runtime that is built with those can run it."
        ) from failure
    return results


def _in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    with temporary_folder() as folder:
        file = Path(folder, "call")
        file.write_bytes(pickle.dumps((function, arguments)))
        # Qualcomm's backend downloads its SDK unless this is set.
        status, log = run_main(child.__name__, file, QNN_SDK_ROOT="")
        if status:
            raise VerifyError(_explain(status, log))
        return pickle.loads(file.read_bytes())


def _explain(status: int, log: str) -> str:
    stage, _, log = log.rpartition(f"\n{STAGE}")[2].partition("\n")
    said = [line.rstrip(": ") for line in _LOG_LINE.findall(log)][:_MOST_LINES]
    last = log.strip().rpartition("\n")[2]
    where = [f", {words.format(x[1])}" for sign, words in _CULPRITS if (x := re.search(sign, log))]
    if status < 0:
        verb, why = ending(status)
    elif code := re.search(r"0x:?([0-9a-f]{1,2})\b", last):
        meaning = _MEANINGS.get(int(code[1], 16), "an unknown error")
        verb, why = "failed", f"{meaning} (error 0x{code[1]})"
    else:
        verb, why = "failed", last.rstrip(".") or f"exit status {status}"
    summary = f"ExecuTorch's runtime {verb} while {stage}{''.join(where[:1])}: {why}."
    return "\n  ".join([f"{summary} It said:", *said]) if said else summary
