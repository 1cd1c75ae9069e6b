"""Runs a compiled Ultralytics model behind Ultralytics' own `predict`, `track` and `val`."""

import os
from typing import TYPE_CHECKING

from castiron._runtime import program
from castiron._runtime.program import Program, describe
from castiron._support.errors import InputError, LoadError
from castiron.ultralytics._metadata import Metadata, require_ultralytics

if TYPE_CHECKING:
    from ultralytics import YOLO

__all__ = ["load"]


def load(source: str | os.PathLike[str] | Program, threads: int | None = None) -> "YOLO":
    """A `YOLO` that runs on a `.iron` file, or on a Program, that was compiled from one.

    `threads` is as in `castiron.load`. The file is a program: running it means trusting it.
    """
    if isinstance(source, Program):
        if threads is not None:
            raise InputError("a Program has its threads already: give them to castiron.load")
        name, loaded = "the program", source
    else:
        name, loaded = os.fsdecode(source), program.load(source, threads)
    if Metadata.NAME not in describe(loaded).bundle.attachments:
        raise LoadError(
            f"{name} was not compiled from an Ultralytics model. Give castiron.compile the YOLO "
            "itself, not its .model, or the path of its checkpoint."
        )
    require_ultralytics("castiron.ultralytics.load", LoadError)
    from castiron.ultralytics._yolo import CompiledYOLO  # it imports torch and Ultralytics

    return CompiledYOLO(name, loaded)
