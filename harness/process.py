"""Child processes, so that an engine's threads, crashes and hangs stay its own."""

import contextlib
import ctypes
import io
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self, TypeVar

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_LONGEST_MESSAGE = 200
# The peers report their use unless told not to; OpenVINO's only switch is `CI`.
NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "CI": "true",
    "NNCF_CI": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class ChildError(Exception):
    """What ran in the child raised an exception."""


class ChildLostError(ChildError):
    """The child died or hung."""


class Process:
    """Runs a command, or a function in a fork of this process. Its output is added to `log`."""

    def __init__(
        self,
        job: Sequence[object] | Callable[[], object],
        cpus: Collection[int] = (),
        environment: Mapping[str, str] | None = None,
        log: Path | None = None,
    ) -> None:
        self._log = log.open("a+b") if log else tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._status: int | None = None
        self._timeout: float | None = None
        variables = {**child_environment(), **(environment or {})}
        with open(os.devnull) as nothing, _pinned(cpus):
            streams = [nothing.fileno(), self._log.fileno(), self._log.fileno()]
            self.started = time.monotonic()
            self.pid = (_fork if callable(job) else _spawn)(job, streams, variables)

    def finish(self, timeout: float) -> None:
        timer = threading.Timer(timeout, self._time_out, [timeout])
        timer.start()
        try:
            self._wait()
        finally:
            timer.cancel()
        if self._status:
            raise self._lost()

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._wait()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait(self) -> None:
        if self._status is None:
            _, status, usage = os.wait4(self.pid, 0)
            self._status = os.waitstatus_to_exitcode(status)
            self.peak_bytes = usage.ru_maxrss * 1024
            self._log.seek(0)
            self.output = self._log.read().decode(errors="replace")

    def _signal(self, number: int) -> None:
        """To its whole group, which holds any C compiler that it started."""
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def _time_out(self, timeout: float) -> None:
        self._timeout = timeout
        self._signal(signal.SIGKILL)

    def _lost(self) -> ChildLostError:
        self._wait()
        if self._timeout is not None:
            return ChildLostError(f"no answer in {self._timeout:g} s")
        status, last = self._status or 0, self.output.strip().rpartition("\n")[2]
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        error = ChildLostError(_one_line(f"crashed with {cause}" + f" after: {last}" * bool(last)))
        error.add_note(self.output[-4000:])
        return error


def child_environment() -> dict[str, str]:
    # Every engine keeps its bytecode, however it was installed.
    python = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONDONTWRITEBYTECODE": ""}
    return {**os.environ, **NO_TELEMETRY, **python}


def run(*command: object, timeout: float = 7200, **options: Any) -> Process:
    """Run a command to its end. The result has its `output`, `peak_bytes` and `started`."""
    with Process(command, **options) as process:
        process.finish(timeout)
    return process


class Worker(Process):
    """A process that runs only during `call`: between calls even a spinning pool is stopped.

    It is a new interpreter, which imports only what it is asked to call. With `fork`, it starts
    with this process's imports instead.
    """

    def __init__(self, *, fork: bool = False, **options: Any) -> None:
        self._connection, far_end = Pipe()
        self.has_failed = False
        with far_end:
            os.set_inheritable(far_end.fileno(), True)
            main = getattr(sys.modules["__main__"].__spec__, "name", "__main__")
            command = [sys.executable, "-m", __name__, far_end.fileno(), main]
            super().__init__((lambda: _serve(far_end, "__main__")) if fork else command, **options)

    def call(self, function: Callable[..., T], *args: Any, timeout: float = 1800) -> T:
        """Return `function(*args)`. The function, its arguments and its result must pickle."""
        failed_before, self.has_failed = self.has_failed, True
        self._signal(signal.SIGCONT)
        try:
            self._connection.send((function, args))
            if not self._connection.poll(timeout):
                self._time_out(timeout)
                raise self._lost()
            result, problem = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._lost() from None
        self._signal(signal.SIGSTOP)
        if problem:
            raise ChildError(problem)
        self.has_failed = failed_before
        return result

    def close(self) -> None:
        super().close()
        self._connection.close()


class Workers(contextlib.ExitStack):
    """One worker for each key, so that a series of calls pays for its imports once."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[Hashable, Worker] = {}

    def get(self, name: Hashable, **options: Any) -> Worker:
        """A worker in which anything went wrong is replaced."""
        key = name, repr(options)
        if key in self._kept and self._kept[key].has_failed:
            self._kept.pop(key).close()
        if key not in self._kept:
            self._kept[key] = self.enter_context(Worker(**options))
        return self._kept[key]


def in_child(function: Callable[..., T], *args: Any, timeout: float = 1800, **options: Any) -> T:
    """One call, in a worker of its own."""
    with Worker(**options) as worker:
        return worker.call(function, *args, timeout=timeout)


def parallel_map(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """One item on each CPU at a time. Not in threads, from which it is unsafe to fork."""
    count = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(function, items))


@contextlib.contextmanager
def _pinned(cpus: Collection[int]) -> Iterator[None]:
    """A child inherits its CPUs, and so is on them from its first instruction."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _spawn(command: Sequence[object], streams: list[int], variables: dict[str, str]) -> int:
    words = list(map(str, command))
    actions = [(os.POSIX_SPAWN_DUP2, file, number) for number, file in enumerate(streams)]
    return os.posix_spawnp(words[0], words, variables, file_actions=actions, setpgroup=0)


def _fork(job: Callable[[], object], streams: list[int], variables: dict[str, str]) -> int:
    _flush()
    if pid := os.fork():
        os.setpgid(pid, pid)
        return pid
    try:
        for number, file in enumerate(streams):
            os.dup2(file, number)
        os.environ.update(variables)
        job()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(connection: Connection, main: str) -> None:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            """What the parent knows as `__main__` has its own name in a new interpreter."""
            return super().find_class(main if module == "__main__" else module, name)

    # A stopped process would never notice that its parent has gone.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.set_inheritable(connection.fileno(), False)
    while True:
        function, args = Unpickler(io.BytesIO(connection.recv_bytes())).load()
        try:
            reply = pickle.dumps((function(*args), None))
        except Exception as error:
            traceback.print_exc()
            reply = pickle.dumps((None, _one_line(f"{type(error).__name__}: {error}")))
        _flush()
        connection.send_bytes(reply)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _one_line(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_MESSAGE]


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2])
