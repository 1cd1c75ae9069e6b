"""What became of each entry, kept in a file of its own so that a run can be resumed."""

import enum
import json
from dataclasses import asdict, dataclass
from pathlib import Path


class Outcome(enum.StrEnum):
    passed = "passed"
    refused = "refused"  # by a CompileError that names the operators
    wrong = "wrong"
    crashed = "crashed"  # any other error, a signal, or no end
    unexported = "not exported"  # torch.export fails on a sample
    unsampled = "no samples"  # that PyTorch can run on a CPU


FAULTS = (Outcome.wrong, Outcome.crashed)


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""
    samples: int = 0


@dataclass(frozen=True)
class Verdicts:
    folder: Path

    def get(self, name: str, dtype: str) -> Verdict | None:
        path = self._path(name, dtype)
        if not path.exists():
            return None
        fields = json.loads(path.read_text())
        return Verdict(**fields | {"outcome": Outcome(fields["outcome"])})

    def put(self, name: str, dtype: str, verdict: Verdict) -> None:
        path = self._path(name, dtype)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(verdict)))

    def _path(self, name: str, dtype: str) -> Path:
        return self.folder / dtype / f"{name}.json"
