"""What a delegate is, and how one is found by its name."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from castiron._runtime.registry import KINDS, Runner, kind_named, lacking
from castiron._support.errors import CompileError
from castiron.delegates._region import Region


@dataclass(frozen=True, kw_only=True)
class Delegate:
    """The base of backends. A subclass that sets `name` is known by it from then on.

    castiron keeps the operators that `keep_operators` names, the modules whose paths are in
    `keep_modules`, and regions of fewer than `min_block_size` operators. With `require_full`,
    keeping any is an error. `dry_run` only says what would go where, and why.
    """

    keep_operators: Sequence[str] = ()
    keep_modules: Sequence[str] = ()
    min_block_size: int = 5
    require_full: bool = False
    dry_run: bool = False

    name: ClassVar[str]
    packages: ClassVar[tuple[str, ...]] = ()  # that `load` imports

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            if not re.fullmatch("[a-z0-9_.-]{1,63}", cls.name):
                raise CompileError(
                    f"A delegate's name is up to 63 of a-z, 0-9, _, . and -; got {cls.name!r}."
                )
            KINDS[cls.name] = cls

    def __post_init__(self) -> None:
        if not hasattr(self, "name"):
            raise CompileError(f"{type(self).__name__} needs a name: subclass it, and set `name`.")
        for names in (self.keep_operators, self.keep_modules):
            if not isinstance(names, list | tuple) or not all(isinstance(x, str) for x in names):
                raise CompileError(f"keep_operators and keep_modules list names; got {names!r}.")
        if not isinstance(self.min_block_size, int):
            raise CompileError(f"min_block_size is a number; got {self.min_block_size!r}.")
        for flag in (self.require_full, self.dry_run):
            if not isinstance(flag, bool):
                raise CompileError(f"require_full and dry_run are true or false; got {flag!r}.")

    @property
    def is_exact(self) -> bool:
        """Whether it computes float32 layers in float32."""
        return True

    def check_machine(self) -> None:
        """Raises CompileError if it cannot compile here."""
        if missing := lacking(self.packages):
            raise CompileError(f"The delegate {self.name!r} needs {missing}")

    def refusal(self, layer: Region) -> str | None:
        """Why it does not take this region of one operator, or None if it does."""
        raise NotImplementedError

    def compile(self, region: Region) -> bytes:
        """All that `load` will need. If this raises or crashes, castiron keeps the region."""
        raise NotImplementedError

    @staticmethod
    def load(payload: bytes, threads: int) -> Runner:
        """A function from the region's inputs, which it must not change or keep, to its outputs."""
        raise NotImplementedError


def resolve(given: Any) -> tuple[Delegate, ...]:
    """Each is a Delegate, a name, or a name with its options, as `xnnpack={"dry_run": true}`."""
    if not isinstance(given, list | tuple) or not all(isinstance(x, Delegate | str) for x in given):
        raise CompileError(f"delegates is a list of Delegates or of their names; got {given!r}.")
    return tuple(_named(x) if isinstance(x, str) else x for x in given)


def _named(text: str) -> Delegate:
    name, _, options = text.partition("=")
    if not (kind := kind_named(name)):
        raise CompileError(f"There is no delegate {name!r}. Choose from: {', '.join(KINDS)}.")
    try:
        delegate: Delegate = kind(**json.loads(options or "{}"))
    except (TypeError, ValueError) as problem:
        raise CompileError(
            f"The options of {name!r} must be its own, in JSON: {problem}."
        ) from None
    return delegate
