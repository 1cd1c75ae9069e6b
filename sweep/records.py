"""What the sweep learned about each model, kept in a folder beside that model's files."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

from harness import cache
from sweep.catalogue import Entry

IRON = "model.iron"
ONNX = "model.onnx"
PROFILE = "profile.txt"
LOG = "log.txt"


class Outcome(StrEnum):
    PASSES = "passes"
    WRONG = "wrong"
    CRASHED = "crashed"
    REFUSED = "refused"
    EXPORT_FAILS = "export fails"
    NOT_BUILT = "not built"
    """The library could not make the model, as when its weights cannot be downloaded."""


def root() -> Path:
    return cache.root("sweep")


def folder_of(entry: Entry) -> Path:
    return root() / entry.title


@dataclass(frozen=True)
class Record:
    @classmethod
    def _path(cls, entry: Entry) -> Path:
        return folder_of(entry) / f"{cls.__name__.lower()}.json"

    @classmethod
    def load(cls, entry: Entry) -> Self | None:
        return cache.load_record(cls, cls._path(entry))

    @classmethod
    def forget(cls, entry: Entry) -> None:
        cls._path(entry).unlink(missing_ok=True)

    def save(self, entry: Entry) -> None:
        cache.save_record(self, self._path(entry))


@dataclass(frozen=True)
class Check(Record):
    """How castiron fared."""

    outcome: str
    detail: str = ""
    shape: str = ""
    """Of the first input."""
    error: float | None = None
    """The largest among the outputs, on the input that the compiler never saw."""
    contrast: float | None = None
    """The error that the example's answer would have as the other input's. A model whose answer
    ignored its input would prove nothing by passing."""
    compile_seconds: float | None = None
    """Of CPU time, with torch.export and the check of the example."""
    source: str = ""
    """The digest of the castiron that was checked."""


@dataclass(frozen=True)
class Peer(Record):
    """Whether there is an ONNX file on which ONNX Runtime gives PyTorch's answers."""

    exporter: str = ""
    failure: str = ""


@dataclass(frozen=True)
class Timing(Record):
    """The median of a call's seconds."""

    castiron: float
    onnxruntime: float | None

    @property
    def speed_up(self) -> float | None:
        return self.onnxruntime / self.castiron if self.onnxruntime else None
