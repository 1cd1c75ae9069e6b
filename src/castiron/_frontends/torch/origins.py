"""Finds where the user wrote an fx node, and tells whose code a file holds."""

import enum
import functools
import itertools
import re
import sysconfig
from pathlib import PurePath, PureWindowsPath

import torch
from torch import fx

from castiron._ir.graph import Origin

_TORCH = PurePath(torch.__file__).parent
_CASTIRON = PurePath(__file__).parents[2]
_STANDARD_LIBRARY = PurePath(sysconfig.get_path("stdlib"))
_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Owner(enum.IntEnum):
    """Of a file of code. The higher, the more that its lines tell the user."""

    TOOLING = enum.auto()  # Python's own modules, and those that the tracer works out sizes with
    TORCH = enum.auto()
    CASTIRON = enum.auto()
    LIBRARY = enum.auto()
    USER = enum.auto()


def origin_of(node: fx.Node) -> Origin:
    """The innermost of the user's own lines or, if there is none, of a library's."""
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    frames = [(_path(f), line) for f, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    frames = [frame for frame in frames if not frame[0].name.startswith("<eval_with_key>")]
    frames.sort(key=lambda frame: owner_of(frame[0]))
    # The file's name alone keeps a compiled file the same on every machine.
    source = [f"{file.name}:{line}" for file, line in frames[-1:]]
    return Origin("".join(modules[-1:]), "".join(source))


def _path(name: str) -> PurePath:
    """A program that was exported on Windows may be compiled elsewhere."""
    return PureWindowsPath(name) if "\\" in name else PurePath(name)


@functools.lru_cache(1024)
def owner_of(file: PurePath) -> Owner:
    library = library_of(file)
    if is_torch_file(file):
        return Owner.TORCH
    if library == "castiron" or file.is_relative_to(_CASTIRON):
        return Owner.CASTIRON
    if library:
        return Owner.TOOLING if library in ("sympy", "mpmath") else Owner.LIBRARY
    is_pythons = file.is_relative_to(_STANDARD_LIBRARY) or file.name.startswith("<frozen ")
    return Owner.TOOLING if is_pythons else Owner.USER


def is_torch_file(file: PurePath) -> bool:
    """An exported program may name the files of another machine."""
    return library_of(file) == "torch" or file.is_relative_to(_TORCH)


def library_of(file: PurePath) -> str | None:
    """The installed package that holds it."""
    pairs = itertools.pairwise(file.parts)
    return next((name for at, name in pairs if at in ("site-packages", "dist-packages")), None)
