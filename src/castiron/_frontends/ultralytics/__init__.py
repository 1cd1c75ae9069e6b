"""Reads a `YOLO` or its checkpoint. This file imports neither Ultralytics nor torch."""

import os
import sys

from castiron._frontends.kinds import Kind, kind_of


def is_ultralytics(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return kind_of(source) is Kind.ULTRALYTICS
    engine = sys.modules.get("ultralytics.engine.model")
    return engine is not None and isinstance(source, engine.Model)
