"""The stages of a run, against one deadline. Only child processes touch the GPU.

The peers compile side by side while the models are checked. Timing starts once all have finished
or been given up.
"""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

import castiron
from castiron._runtime import library
from gpu_check import archive, device, emulation, kernels, packages, primitives, racers, startup
from gpu_check.manifest import Entry, Manifest
from gpu_check.models import REFERENCE_MODELS
from gpu_check.results import COMPILED, EAGER, OURS, Results, Row, report
from harness import cache, machine, timing
from harness.process import ChildError, Worker

T = TypeVar("T")

# The most seconds for one child's part in each stage. The emulator has only the deadline.
_PRIMITIVES, _KERNELS, _STARTUP, _MODEL, _TURN = 40, 70, 90, 100, 15
_RESERVE_PER_ENTRY = 6  # seconds that the peers must leave for the race and the warm starts
_ROUNDS, _TURN_SECONDS = 10, 0.04


class Run(contextlib.ExitStack):
    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        scratch: Path,
        output: Path,
        deadline: float,
    ) -> None:
        super().__init__()
        self.folder, self.manifest, self.scratch, self.output = folder, manifest, scratch, output
        self.started, self.deadline = time.monotonic(), deadline
        reserve = min(_RESERVE_PER_ENTRY * len(manifest.entries), (deadline - self.started) / 3)
        self.peers_deadline = deadline - reserve
        self.rows = {entry: Row(*entry) for entry in manifest.entries}
        self.emulation = emulation.environment(folder)
        self.results = Results(bool(self.emulation), list(self.rows.values()))
        self.racers: dict[Entry, dict[str, Worker]] = {entry: {} for entry in self.rows}
        self.lock, self.cores = threading.RLock(), threading.Semaphore(machine.cpu_count())
        # A worker dies with the thread that started it, so these threads last as long as the run.
        self.threads = self.enter_context(ThreadPoolExecutor(machine.cpu_count() + len(self.rows)))
        self.workers: dict[Worker, str] = {}
        self.callback(self._stop)

    def all(self, stages: Collection[str]) -> bool:
        """Returns whether every check of ours passed. A missed target fails nothing."""
        self.output.mkdir(parents=True, exist_ok=True)
        for name in ("log.txt", "profiles.txt"):
            (self.output / name).write_text("")
        cases = self._compiled(self.manifest.cases) if "kernels" in stages else []
        has_models = {"startup", "models", "race"} & set(stages)
        entries = self._compiled(self.rows) if has_models else []
        self._each(self._unpack, {*cases, *(entry.model for entry in entries)})
        if "primitives" in stages:
            self._primitives()
        self._each(self._case, cases)
        if "startup" in stages:
            self._each(self._cold_start, entries)
        if "race" in stages:
            self._check_and_race(entries)
        elif "models" in stages:
            self._each(lambda entry: self._close(self._check(entry)), entries)
        self._close_all()
        if "startup" in stages:
            for entry in entries:
                self._warm_start(entry)
            self._measure_installs()
        self._say("done")
        print(f"\n{report(self.results, REFERENCE_MODELS)}", flush=True)
        return not self.results.failures

    # The stages.

    def _compiled(self, subjects: Iterable[T]) -> list[T]:
        failures = self.manifest.failures
        for name in filter(failures.__contains__, map(str, subjects)):
            self._judge(name, [f"it did not compile: {failures[name]}"])
        return [subject for subject in subjects if str(subject) not in failures]

    def _unpack(self, name: str) -> None:
        archive.unpack(self.folder / f"{name}.xz", self.scratch)

    def _primitives(self) -> None:
        with self._failing("primitives"), self._child("primitives") as worker:
            for name, problem in self._call(
                worker, _PRIMITIVES, primitives.check, self.folder
            ).items():
                self._judge(f"primitive {name}", [problem] if problem else [])

    def _case(self, name: str) -> None:
        with self._failing(name), self._child(name) as worker:
            self._describe(worker)
            largest, problems = self._call(worker, _KERNELS, kernels.check_case, name, self.scratch)
            self._judge(name, problems, f"largest error {largest:.1e}")

    def _cold_start(self, entry: Entry) -> None:
        """Side by side, since the driver's compiles would take too long one after another."""
        with self._failing(f"{entry}, cold start"):
            seconds, _ = self._start(entry)
            if not self.results.is_emulated:
                self.rows[entry].cold_seconds = seconds
                self._say(f"{entry}: first result after {seconds:.2f} s, cold")

    def _warm_start(self, entry: Entry) -> None:
        row = self.rows[entry]
        if row.cold_seconds or self.results.is_emulated:
            with self._noting(f"{entry}, warm start"):
                seconds, taken = self._start(entry)
                if not self.results.is_emulated:
                    row.warm_seconds, row.device_bytes = seconds, taken
                    self._say(f"{entry}: {seconds:.2f} s warm, {taken / 1e6:.0f} MB of the GPU")

    def _start(self, entry: Entry) -> tuple[float, int]:
        path = self.scratch / f"{entry}.iron"
        self.rows[entry].file_bytes = path.stat().st_size
        with self._child(str(entry)) as worker:
            finished, taken = self._call(worker, _STARTUP, startup.first_result, path)
            return finished - worker.started, taken

    def _check(self, entry: Entry) -> Worker | None:
        """The worker, if our program ran in it. One that is wrong is still worth a profile."""
        row, worker = self.rows[entry], None
        with self._failing(str(entry)):
            worker = self._worker(str(entry))
            self._describe(worker)
            self._call(worker, _MODEL, racers.load, entry, self.scratch)
            found = self._call(worker, _MODEL, racers.check, self.manifest.precision)
            row.decibels, row.least_decibels, problems = found
            row.is_right = not problems
            self._judge(str(entry), problems, f"{found[0]:.1f} dB, where {found[1]:.1f} would do")
            self.racers[entry][OURS] = worker
            return worker
        self._close(worker)
        return None

    def _check_and_race(self, entries: list[Entry]) -> None:
        compiles = [self.threads.submit(self._compile_peer, entry) for entry in entries]
        self._each(self._check, entries)
        entries = [entry for entry in entries if OURS in self.racers[entry]]
        for entry in entries:
            self._profile(entry)
        for entry in entries:
            self._enter_eager(entry)
        wait(compiles)
        for entry in entries:
            self._race(entry)
        for each in compiles:
            each.result()

    def _compile_peer(self, entry: Entry) -> None:
        """Freezing folds batch norm into the weights. If that fails, it is tried without."""
        niceness = 2 if entry.batch == 1 else 8
        for freezing in ("1", "0"):
            label, worker = f"{entry}, {COMPILED} with freezing={freezing}", None
            with self._noting(label):
                settings = {
                    "TORCHINDUCTOR_FREEZING": freezing,
                    "TORCHINDUCTOR_COMPILE_THREADS": "4",
                }
                _seconds_until(self.peers_deadline)
                worker = self._worker(label, **settings)
                self._before_race(worker, racers.load, entry, self.scratch)
                self._before_race(worker, racers.enter_compiled, niceness)
                self.racers[entry][COMPILED] = worker
                self._say(f"{label}: ready")
                return
            self._close(worker)

    def _profile(self, entry: Entry) -> None:
        with self._noting(f"{entry}, profile"):
            text = self._before_race(self.racers[entry][OURS], racers.profile)
            if not self.results.is_emulated:
                self._append("profiles.txt", str(entry), text)

    def _enter_eager(self, entry: Entry) -> None:
        worker = self.racers[entry][OURS]
        for layout in EAGER:
            with self._noting(f"{entry}, {layout}"):
                self._before_race(worker, racers.enter_eager, layout)
                self.racers[entry][layout] = worker

    def _race(self, entry: Entry) -> None:
        workers, row = self.racers[entry], self.rows[entry]
        times: dict[str, list[float]] = {racer: [] for racer in workers}
        turns = (1, 0) if self.results.is_emulated else (_ROUNDS, _TURN_SECONDS)
        for order in timing.rounds(workers, turns[0]):
            for racer in filter(times.__contains__, order):
                taken = times.pop(racer)  # one that fails is out
                is_our_fault = racer == OURS and not workers[racer].has_failed
                with (self._failing if is_our_fault else self._noting)(f"{entry}, {racer}'s turn"):
                    taken += self._call(workers[racer], _TURN, racers.turn, racer, turns[1])
                    times[racer] = taken
        if self.results.is_emulated:
            self._say(f"{entry}: {'; '.join(sorted(times))} took turns")
            return
        row.seconds = {racer: statistics.median(taken) for racer, taken in times.items()}
        listed = "; ".join(f"{racer} {x * 1e3:.3f} ms" for racer, x in row.seconds.items())
        self._say(f"{entry}: {listed}")

    def _measure_installs(self) -> None:
        sources = Path(castiron.__file__).parent.rglob("*")
        self.results.install_bytes = {
            "castiron's runtime library": Path(library.PATH).stat().st_size,
            "castiron's Python package": sum(
                x.stat().st_size for x in sources if x.suffix != ".pyc"
            ),
            "NumPy and xxhash": packages.installed_bytes("numpy", "xxhash"),
            "PyTorch and what it requires": packages.installed_bytes("torch"),
        }

    # Child processes.

    def _each(self, function: Callable[[T], object], items: Iterable[T]) -> None:
        """One on each core at a time, in order."""

        def in_turn(item: T) -> None:
            try:
                function(item)
            finally:
                self.cores.release()

        started = [self.threads.submit(in_turn, item) for item in items if self.cores.acquire()]
        for each in started:
            each.result()

    def _worker(self, label: str, **settings: str) -> Worker:
        """Workers of one label share the driver's cache of compiled PTX, which starts empty."""
        _seconds_until(self.deadline)
        (own := self.scratch / "caches" / label).mkdir(parents=True, exist_ok=True)
        environment = {
            "CUDA_CACHE_PATH": str(own),
            "CUDA_CACHE_DISABLE": "0",
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(self.scratch / "inductor"),
            "HF_HUB_OFFLINE": "1",
            "YOLO_CONFIG_DIR": str(own),
        }
        with self.lock:  # or one child would inherit another's end of its pipe
            worker = Worker(environment=environment | self.emulation | settings)
            self.workers[worker] = label
        return worker

    @contextlib.contextmanager
    def _child(self, label: str) -> Iterator[Worker]:
        worker = self._worker(label)
        try:
            yield worker
        finally:
            self._close(worker)

    def _call(self, worker: Worker, most: float, function: Callable[..., T], *arguments: Any) -> T:
        left = _seconds_until(self.deadline)
        timeout = left if self.results.is_emulated else min(left, most)
        return worker.call(function, *arguments, timeout=timeout)

    def _before_race(self, worker: Worker, function: Callable[..., T], *arguments: Any) -> T:
        """It may wait long for the GPU. The child itself limits how long it then keeps it."""
        return worker.call(function, *arguments, timeout=_seconds_until(self.peers_deadline))

    def _describe(self, worker: Worker) -> None:
        if not self.results.setup:
            self.results.setup = self._call(worker, _KERNELS, device.description)

    def _close(self, worker: Worker | None) -> None:
        if label := self.workers.pop(worker, None):
            worker.close()
            if worker.output:
                self._append("log.txt", label, worker.output)

    def _close_all(self) -> None:
        for worker in list(self.workers):
            self._close(worker)

    def _stop(self) -> None:
        self.deadline = self.peers_deadline = time.monotonic()
        self._close_all()

    # Results, which are printed and saved as they come.

    @contextlib.contextmanager
    def _failing(self, name: str) -> Iterator[None]:
        try:
            yield
        except ChildError as error:
            self._judge(name, [str(error)])

    @contextlib.contextmanager
    def _noting(self, name: str) -> Iterator[None]:
        try:
            yield
        except ChildError as error:
            self.results.notes.append(f"{name}: {error}")
            self._say(f"{name}: left out: {error}")

    def _judge(self, name: str, problems: list[str], detail: str = "") -> None:
        if problems:
            self.results.failures.append(f"{name}: {'; '.join(problems)}")
            self._say(f"{name}: FAILED: {'; '.join(problems)}")
        else:
            self.results.passed.append(name)
            self._say(f"{name}: passed" + f", {detail}" * bool(detail))

    def _say(self, line: str) -> None:
        with self.lock:
            print(f"[{time.monotonic() - self.started:3.0f} s] {line}", flush=True)
            cache.save_record(self.results, self.output / "results.json")
            (self.output / "report.md").write_text(report(self.results, REFERENCE_MODELS))

    def _append(self, name: str, heading: str, text: str) -> None:
        with self.lock, (self.output / name).open("a") as file:
            file.write(f"== {heading}\n{text}\n")


def _seconds_until(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise ChildError("no time was left")
    return left
