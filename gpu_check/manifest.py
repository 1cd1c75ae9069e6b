"""What a prepared folder holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from harness import cache

_FILE = "manifest.json"


class Entry(NamedTuple):
    model: str
    batch: int

    def __str__(self) -> str:
        return f"{self.model}-batch{self.batch}"


@dataclass(frozen=True)
class Manifest:
    cases: list[str]
    models: list[str]
    batches: list[int]
    precision: str  # of the models
    failures: dict[str, str]  # why a case or an entry did not compile

    @property
    def entries(self) -> list[Entry]:
        """The most valuable first."""
        return [Entry(model, batch) for batch in sorted(self.batches) for model in self.models]

    def save(self, folder: Path) -> None:
        cache.save_record(self, folder / _FILE)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cache.load_record(cls, folder / _FILE)
