"""Gives each stream a cache, and decodes the streams that run together as one batch.

It has no thread. Whichever thread needs a token takes a step for all streams, and the others wait.
"""

import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from castiron._runtime.batch import Batcher
from castiron._runtime.program import Program
from castiron._support.errors import RunError
from castiron.llm._cache import Cache
from castiron.llm._choosing import Choice

_MOST_AHEAD = 8  # tokens made for a stream that has not asked, so that a slow reader stays in step


class Busy(RunError):
    """A model already has its `max_streams` open streams."""

    __module__ = "castiron.llm"


class Job:
    """One stream's work. `choose` gives the token that follows a text, from its logits."""

    def __init__(
        self, prompt: list[int], text: list[int], choose: Callable[[list[int], np.ndarray], Choice]
    ) -> None:
        self.prompt, self.text, self._choose = prompt, list(text), choose
        self.cache: Cache | None = None
        self.cached_tokens = 0
        self.ready: deque[Choice | Exception] = deque()
        self.is_started = self.is_awaited = self.is_decoding = self.is_complete = False
        self.is_closed = False  # set without the lock, since a finalizer can run anywhere

    @property
    def is_running(self) -> bool:
        return self.is_started and not (self.is_complete or self.is_closed)

    def read(self, cache: Cache, batcher: Batcher) -> list[np.ndarray]:
        """One chunk. It gives logits only when the whole text has been read."""
        call, tokens = cache.prefill(self.text)
        logits = batcher.run([call])
        cache.add(tokens)
        return logits if len(cache.held) == len(self.text) else []

    def add(self, logits: np.ndarray) -> None:
        choice = self._choose(self.text, logits)
        self.text.append(choice.token)
        self.ready.append(choice)
        self.is_decoding, self.is_complete = True, choice.reason is not None

    def fail(self, error: Exception) -> None:
        self.is_complete = True
        self.ready.append(error)


class Scheduler:
    def __init__(
        self, program: Program, make_cache: Callable[[Program], Cache], max_streams: int | None
    ) -> None:
        self._batcher, self._make_cache = Batcher(program), make_cache
        self.max_streams = max_streams
        self._free = [make_cache(self._batcher.clone())]  # the one that has been idle longest first
        self._jobs: list[Job] = []
        self._changed = threading.Condition()
        self._stepper: int | None = None  # the thread that is taking a step

    def open(self, job: Job) -> None:
        with self._changed:
            # One that has a cache stays until a step frees that.
            self._jobs = [x for x in self._jobs if x.cache or not x.is_closed]
            if sum(not x.is_closed for x in self._jobs) == self.max_streams:
                raise Busy(
                    f"the model already has its max_streams of {self.max_streams} open. Finish or "
                    "close a stream first"
                )
            self._jobs.append(job)

    def take(self, job: Job) -> Choice | None:
        """Its next token, or None if it is closed."""
        me = threading.get_ident()
        if self._stepper == me:
            raise RunError("a stream was read from inside a step of its own model")
        job.is_started = job.is_awaited = True
        try:
            while self._wait_for_turn(job, me):
                self._step()
                self._end_turn(me)
        finally:
            job.is_awaited = False
            self._end_turn(me)
        found = None if job.is_closed else job.ready.popleft()
        if isinstance(found, Exception):
            raise found
        return found

    def _wait_for_turn(self, job: Job, me: int) -> bool:
        """False if the job needs no step any more."""
        with self._changed:
            while not (job.ready or job.is_closed):
                if self._stepper is None:
                    self._stepper = me
                    return True
                self._changed.wait()
        return False

    def _end_turn(self, me: int) -> None:
        if self._stepper == me:
            with self._changed:
                self._stepper = None
                self._changed.notify_all()

    def _step(self) -> None:
        """A chunk of each prompt, and a token for all if any stream is waiting for one."""
        with self._changed:
            for job in self._jobs:
                if job.cache and not job.is_running:
                    self._free.append(job.cache)
                    job.cache = None
            running = [job for job in self._jobs if job.is_running]
        for job in running:
            if job.is_awaited and not job.is_decoding:
                self._attempt(self._prefill, [job])
        batch = [
            x for x in running if x.is_running and x.is_decoding and len(x.ready) < _MOST_AHEAD
        ]
        if any(job.is_awaited and not job.ready for job in batch):
            self._attempt(self._decode, batch)

    def _attempt(self, work: Callable[[list[Job]], list[np.ndarray]], jobs: list[Job]) -> None:
        """An error belongs to the streams that it hit. An interruption is only this thread's."""
        try:
            for job, logits in zip(jobs, work(jobs), strict=False):
                try:
                    job.add(logits)
                except Exception as error:
                    job.fail(error)
        except BaseException as error:
            for job in jobs:
                _recover(job)
                if isinstance(error, Exception):
                    job.fail(error)
            if not isinstance(error, Exception):
                raise

    def _prefill(self, jobs: list[Job]) -> list[np.ndarray]:
        (job,) = jobs
        return job.read(job.cache or self._assign(job), self._batcher)

    def _decode(self, jobs: list[Job]) -> list[np.ndarray]:
        pairs = [(job.cache, job.text[-1]) for job in jobs if job.cache]
        logits = self._batcher.run([cache.decode(token) for cache, token in pairs])
        for cache, token in pairs:
            cache.add([token])
        return logits

    def _assign(self, job: Job) -> Cache:
        if not self._free:
            self._free.append(self._make_cache(self._batcher.clone()))
        cache = max(self._free, key=lambda free: free.shared(job.prompt))
        self._free.remove(cache)
        job.cache = cache
        job.cached_tokens = cache.start(job.prompt)
        return cache


def _recover(job: Job) -> None:
    """Has it read again whatever its cache has lost, and the token whose logits it has lost."""
    if cache := job.cache:
        cache.recover(job.text)
        job.is_decoding &= len(cache.held) == len(job.text) - 1
