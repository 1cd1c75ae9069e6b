"""Judges entries in a child process, so that a crash or a hang costs only its own entry."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from conformance.verdicts import Outcome, Verdict

_PATIENCE_SECONDS = 600


class Worker:
    """The child is forked, since importing the samples takes ten times as long as an entry."""

    def __init__(self, judge: Callable[..., Verdict]) -> None:
        self._judge = judge
        self._start()

    def ask(self, *question: Any) -> Verdict:
        self._pipe.send(question)
        try:
            if self._pipe.poll(_PATIENCE_SECONDS):
                verdict: Verdict = self._pipe.recv()
                return verdict
            cause = f"no answer in {_PATIENCE_SECONDS} seconds"
        except EOFError:
            self._child.join()
            cause = f"the process ended with code {self._child.exitcode}"
        self.stop()
        self._start()
        return Verdict(Outcome.crashed, cause)

    def stop(self) -> None:
        self._child.kill()
        self._child.join()
        self._pipe.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=self._serve, args=(theirs,), daemon=True)
        self._child.start()
        theirs.close()

    def _serve(self, pipe: Connection) -> None:
        self._pipe.close()
        while True:
            question = pipe.recv()
            try:
                pipe.send(self._judge(*question))
            except Exception:
                pipe.send(Verdict(Outcome.crashed, traceback.format_exc(limit=-4)))
