"""Writes each stage of a compile into the folder that `CASTIRON_DUMP` names."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from castiron._support.errors import CompileError


class Dump:
    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder
        self._numbers = itertools.count()

    def stage(self, name: str, value: object) -> None:
        """Stages are numbered, so that a listing shows them in order."""
        self.file(f"{next(self._numbers):02}-{name}.txt", value)

    def files(self, folder: str, texts: Mapping[str, str]) -> None:
        for name, text in texts.items():
            self.file(f"{folder}/{name}", text)

    def file(self, name: str, value: object) -> None:
        if not self._folder:
            return
        path = Path(self._folder, name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n", encoding="utf-8")
        except OSError as error:
            raise CompileError(
                f"Cannot write {path} for CASTIRON_DUMP: {error.strerror}."
            ) from None
