"""Call functions in a child process, so that an engine's threads and crashes stay its own."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import ExitStack
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

_PR_SET_PDEATHSIG = 1
_LONGEST_MESSAGE = 200
# The peers report their use unless told not to; OpenVINO's only switch is `CI`.
_NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "CI": "true",
    "NNCF_CI": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class WorkerError(Exception):
    """The function raised an exception."""


class WorkerLostError(WorkerError):
    """The process died or hung."""


class Worker:
    """A process that runs only during `call`: between calls even a spinning pool is stopped."""

    def __init__(
        self, cpus: Collection[int] | None = None, environment: Mapping[str, str] | None = None
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, far_end = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(far_end.fileno()), *map(str, cpus or ())],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[far_end.fileno()],
            env=child_environment(environment or {}),
        )
        far_end.close()
        self.has_failed = False

    def call(self, function: Callable[..., Result], *args: Any, timeout: float = 1800) -> Result:
        """Return `function(*args)`. The function, its arguments and its result must pickle."""
        failed_before, self.has_failed = self.has_failed, True
        self._process.send_signal(signal.SIGCONT)
        try:
            self._connection.send((function, args))
            if not self._connection.poll(timeout):
                self._process.kill()
                raise WorkerLostError(f"no answer in {timeout:g} s")
            result, problem = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerLostError(self._describe_death()) from None
        self._process.send_signal(signal.SIGSTOP)
        if problem:
            raise WorkerError(problem)
        self.has_failed = failed_before
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe_death(self) -> str:
        status = self._process.wait()
        self._log.seek(0)
        return describe_exit(status, self._log.read())


class Workers(ExitStack):
    """One worker for each name, so that a series of races pays for an engine's imports once."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[Hashable, Worker] = {}

    def get(self, name: Hashable, cpus: list[int], environment: Mapping[str, str]) -> Worker:
        """A worker in which anything went wrong is replaced."""
        key = name, tuple(cpus), tuple(environment.items())
        if key in self._kept and self._kept[key].has_failed:
            self._kept.pop(key).close()
        if key not in self._kept:
            self._kept[key] = self.enter_context(Worker(cpus, environment))
        return self._kept[key]


def in_fresh_process(function: Callable[..., Result], *args: Any) -> Result:
    with Worker() as worker:
        return worker.call(function, *args)


def child_environment(extra: Mapping[str, str]) -> dict[str, str]:
    # Every engine keeps its bytecode, however it was installed.
    python = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONDONTWRITEBYTECODE": ""}
    return {**os.environ, **_NO_TELEMETRY, **python, **extra}


def describe_exit(status: int, output: bytes) -> str:
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    last_words = output.decode(errors="replace").strip().rpartition("\n")[2]
    return _one_line(f"crashed with {cause}" + (f" after: {last_words}" if last_words else ""))


def _one_line(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_MESSAGE]


def _serve(connection: Connection, cpus: list[int]) -> None:
    # A stopped process would never notice that its parent has gone.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if cpus:
        os.sched_setaffinity(0, cpus)
    while True:
        function, args = connection.recv()
        try:
            connection.send((function(*args), None))
        except Exception as error:
            connection.send((None, _one_line(f"{type(error).__name__}: {error}")))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), [int(cpu) for cpu in sys.argv[2:]])
