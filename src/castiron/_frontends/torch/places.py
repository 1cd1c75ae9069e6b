"""Says where in a model something happened while it was traced or run."""

import linecache
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from types import FrameType
from typing import Self

from torch import nn

from castiron._frontends.torch.origins import Owner, library_of, owner_of

Line = tuple[str, int]  # a file, and a line's number


@dataclass(frozen=True)
class Place:
    lines: tuple[Line, ...]  # outermost first, of the user's code and the model's libraries
    layer: str = ""  # the innermost, unless that is the model itself

    @classmethod
    def here(cls, module: nn.Module) -> Self:
        frames = list(traceback.walk_stack(sys._getframe()))[::-1]
        entered = (at for at, (x, _) in enumerate(frames) if x.f_locals.get("self") is module)
        return cls._of(frames[next(entered, 0) :], module)

    @classmethod
    def of_error(cls, error: BaseException, module: nn.Module) -> Self:
        """Inside torch.cond, the line is on a stack that Dynamo keeps."""
        causes = [error, error.__cause__ or error.__context__]
        traced = (x for cause in causes for x in getattr(cause, "real_stack", None) or ())
        inner = [(x.filename, x.lineno) for x in traced if x.name != "__torch_function__"]
        return cls._of(traceback.walk_tb(error.__traceback__), module, inner)

    @classmethod
    def _of(
        cls, frames: Iterable[tuple[FrameType, int]], module: nn.Module, inner: Iterable[Line] = ()
    ) -> Self:
        layers = {id(x): f"{path!r} ({type(x).__name__})" for path, x in module.named_modules()}
        del layers[id(module)]
        layer, lines = "", []
        for frame, number in frames:
            layer = layers.get(id(frame.f_locals.get("self")), layer)
            if frame.f_code.co_name != "__torch_function__":
                lines.append((frame.f_code.co_filename, number))
        return cls(tuple(filter(_is_the_models, (*lines, *inner))), layer)

    @property
    def library(self) -> str | None:
        """The installed package whose code this is, and which the user cannot be asked to edit."""
        return library_of(PurePath(self.lines[-1][0])) if self.lines else "torch"

    def __str__(self) -> str:
        """It follows a verb, and ends where the cause can start."""
        layer = f" in the layer {self.layer}" * bool(self.layer)
        if not self.lines:
            return f"{layer}: "
        own = [line for line in self.lines if not library_of(PurePath(line[0]))]
        caller = f"called from {_quoted(own[-1])}" if own and self.library else ""
        return f"{layer} at {_quoted(self.lines[-1])}{caller}"


def _is_the_models(line: Line) -> bool:
    return owner_of(PurePath(line[0])) >= Owner.LIBRARY and bool(linecache.getline(*line))


def _quoted(line: Line) -> str:
    return f"{line[0]}:{line[1]}\n    {linecache.getline(*line).strip()}\n"
