"""What became of each entry, kept in a file of its own so that a run can be resumed."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from harness import cache
from harness.process import ChildError, Workers


class Outcome(enum.StrEnum):
    passed = "passed"
    refused = "refused"  # by a CompileError that names the operators
    wrong = "wrong"
    crashed = "crashed"  # any other error, a signal, or no end
    unexported = "not exported"  # torch.export fails on a sample
    unsampled = "no samples"  # that PyTorch can run on a CPU


FAULTS = (Outcome.wrong, Outcome.crashed)
_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str = ""
    samples: int = 0


def run(
    check: Callable[..., Verdict], chosen: Iterable[tuple[str, str]], folder: Path, resume: bool
) -> dict[tuple[str, str], Verdict]:
    """Check each name and dtype in a child process, so that a crash or a hang costs one entry."""
    folder.mkdir(parents=True, exist_ok=True)
    (log := folder / "log.txt").write_text("")
    verdicts = {}
    with Workers() as workers:
        for name, dtype in chosen:
            path = folder / dtype / f"{name}.json"
            verdict = cache.load_record(Verdict, path) if resume else None
            if verdict is None or verdict.outcome in FAULTS:
                # Forked, since importing the samples takes ten times as long as an entry.
                worker = workers.get(check, fork=True, log=log)
                try:
                    verdict = worker.call(check, name, dtype, timeout=_TIMEOUT_SECONDS)
                except ChildError as error:
                    verdict = Verdict(Outcome.crashed, str(error))
                cache.save_record(verdict, path)
                print(f"{name} {dtype}: {verdict.outcome} {verdict.detail}".strip(), flush=True)
            verdicts[name, dtype] = verdict
    return verdicts
