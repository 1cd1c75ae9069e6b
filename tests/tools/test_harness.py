"""The processes, rounds, cache and tables that the measuring tools share."""

import itertools
import os
import select
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import cache, timing
from harness.markdown import table
from harness.process import ChildError, ChildLostError, Worker, Workers, in_child, run

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
either_start = pytest.mark.parametrize("fork", [False, True], ids=["spawn", "fork"])


@either_start
@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        ((int, "x"), ChildError, "ValueError: invalid literal"),
        ((signal.raise_signal, signal.SIGKILL), ChildLostError, "crashed with SIGKILL"),
        ((os._exit, 3), ChildLostError, "crashed with exit status 3"),
    ],
)
def test_a_child_may_fail_or_die(fork, call, kind, message):
    with pytest.raises(ChildError, match=message) as caught:
        in_child(*call, fork=fork)
    assert caught.type is kind


@either_start
def test_a_worker_has_its_settings_and_is_stopped_between_calls(fork, tmp_path):
    cpus, log = {max(os.sched_getaffinity(0))}, tmp_path / "log"
    log.write_text("earlier ")
    with Worker(fork=fork, cpus=cpus, environment={"SETTING": "1"}, log=log) as worker:
        assert worker.call(os.sched_getaffinity, 0) == cpus
        assert worker.call(os.getenv, "SETTING") == "1"
        worker.call(os.write, 1, b"later")
        pid = worker.call(os.getpid)
        assert os.waitid(os.P_PID, pid, os.WSTOPPED).si_status == signal.SIGSTOP
    assert log.read_text() == "earlier later"


@either_start
def test_a_hung_worker_is_ended_with_what_it_started(fork, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with Worker(fork=fork) as worker, open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        worker.call(os.system, f"exec > {fifo}; sleep 600 &")
        assert not select.select([pipe], [], [], 0)[0]
        with pytest.raises(ChildLostError, match="no answer"):
            worker.call(time.sleep, 600, timeout=0.1)
        assert select.select([pipe], [], [], 60)[0], "sleep still holds the pipe open"


def test_a_worker_is_kept_until_something_fails_in_it():
    with Workers() as workers:
        pid = workers.get("engine").call(os.getpid)
        assert workers.get("engine").call(os.getpid) == pid
        with pytest.raises(ChildError):
            workers.get("engine").call(int, "no number")
        assert workers.get("engine").call(os.getpid) != pid


def test_a_command_may_send_its_own_functions_to_a_worker(tmp_path):
    (tmp_path / "tool.py").write_text(
        "from harness.process import in_child\n"
        "def double(x): return 2 * x\n"
        "if __name__ == '__main__': print(in_child(double, 21))\n"
    )
    paths = {"PYTHONPATH": f"{tmp_path}:{Path(cache.__file__).parents[1]}"}
    assert run(sys.executable, "-m", "tool", environment=paths).output == "42\n"


def test_a_command_that_fails_or_hangs_says_so():
    with pytest.raises(ChildError, match="exit status 2 after: why"):
        run("sh", "-c", "echo first; echo why >&2; exit 2")
    with pytest.raises(ChildError, match="no answer"):
        run("sleep", 600, timeout=0.1)


def test_rounds_alternate_and_a_short_first_call_only_warms_up(monkeypatch):
    assert list(map("".join, timing.rounds("abc", 3))) == ["abc", "cba", "abc"]
    clock = itertools.accumulate([0, 0.2, 0, 0.1, 0, 0.01, 0, 0.02])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert timing.time_calls(lambda: None, 0) == [0.2]
    assert timing.time_calls(lambda: None, 0.025) == pytest.approx([0.01, 0.02])


def test_a_failure_is_cached_unless_the_child_was_lost(tmp_path):
    def write(folder):
        (folder / "half").touch()
        raise error

    error = ChildLostError("out of memory")
    with pytest.raises(ChildLostError):
        cache.fill(tmp_path / "entry", write, keep_failure=True)
    assert not list(tmp_path.iterdir())
    error = ChildError("no such operator")
    folder = cache.fill(tmp_path / "entry", write, keep_failure=True)
    assert cache.failure(cache.fill(folder, pytest.fail)) == "no such operator"
    assert not (folder / "half").exists()


def test_a_table_aligns_figures_and_escapes_bars():
    assert table(["a", "ms", "why"], [["x", 10.5, "p|q"], ["y", "-", "r"]]).splitlines() == [
        "| a   |   ms | why  |",
        "| --- | ---: | ---- |",
        "| x   | 10.5 | p\\|q |",
        "| y   |    - | r    |",
    ]
