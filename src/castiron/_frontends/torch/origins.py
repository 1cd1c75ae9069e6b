"""Finds where the user wrote an fx node."""

import itertools
import re
from pathlib import PurePath

import torch
from torch import fx

from castiron._ir.graph import Origin

_TORCH = PurePath(torch.__file__).parent
_FRAME = re.compile(r'File "(.*)", line (\d+)')


def origin_of(node: fx.Node) -> Origin:
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    frames = [(PurePath(f), line) for f, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    frames = [frame for frame in frames if not frame[0].name.startswith("<eval_with_key>")]
    outside_torch = [frame for frame in frames if not is_torch_file(frame[0])]
    # The file's name alone keeps a compiled file the same on every machine.
    source = [f"{file.name}:{line}" for file, line in (outside_torch or frames)[-1:]]
    return Origin("".join(modules[-1:]), "".join(source))


def is_torch_file(file: PurePath) -> bool:
    """An exported program may name the files of another machine."""
    return library_of(file) == "torch" or file.is_relative_to(_TORCH)


def library_of(file: PurePath) -> str | None:
    """The installed package that holds it."""
    pairs = itertools.pairwise(file.parts)
    return next((name for folder, name in pairs if folder.endswith("-packages")), None)
