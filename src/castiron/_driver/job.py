"""One compile or export: what the user asked for, and what they are told of it."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tqdm import tqdm

from castiron._frontends.torch.records import dataclasses_as_trees
from castiron._frontends.torch.sources import quiet_torch
from castiron._quantise.calibration_data import open_data
from castiron._quantise.recipe import Recipe
from castiron._runtime.program import Program
from castiron._support.dump import Dump
from castiron._support.notes import tell
from castiron.delegates import Delegate
from castiron.delegates._interface import resolve


@dataclass(frozen=True)
class Request:
    """The arguments of `castiron.compile`."""

    source: Any
    args: Sequence[Any] | None
    kwargs: Mapping[str, Any] | None
    dynamic_shapes: Any
    outputs: Sequence[str] | None
    target: str | Sequence[str]
    precision: str
    quantize: str | None
    calibration: Any
    keep_float: Sequence[str]
    delegates: Sequence[Delegate | str]
    strict_math: bool
    verify: bool
    strip: bool
    context: int | None
    cache: str | None

    @property
    def describes_calls(self) -> bool:
        options = (self.args, self.kwargs, self.dynamic_shapes, self.outputs)
        return any(option is not None for option in options)


@dataclass
class Job:
    request: Request
    recipe: Recipe
    delegates: Sequence[Delegate]
    dump: Dump
    progress: Callable[[str], object]
    notes: list[str] = field(default_factory=list)  # for the user, if the job succeeds
    attachments: dict[str, bytes] = field(default_factory=dict)  # for the file
    summary: str = ""  # of the program, once there is one
    # Each raises VerifyError if the methods do not work together. It may change the state.
    checks: list[Callable[[Program], None]] = field(default_factory=list)


@contextlib.contextmanager
def started(request: Request) -> Iterator[Job]:
    """One line on stderr says what is happening, if stderr is a terminal."""
    recipe = Recipe(request.quantize, request.precision, request.calibration, request.keep_float)
    if recipe.calibration is not None:
        recipe = replace(recipe, calibration=open_data(recipe.calibration))
    delegates, dump = resolve(request.delegates), Dump(os.environ.get("CASTIRON_DUMP"))
    for delegate in delegates:
        if not delegate.dry_run:
            delegate.check_machine()
    line = tqdm(disable=None, leave=False, bar_format="castiron: {desc} [{elapsed}]")
    with line, quiet_torch(), dataclasses_as_trees((request.args, request.kwargs)):
        yield (job := Job(request, recipe, delegates, dump, line.set_description_str))
    tell(job.notes)
