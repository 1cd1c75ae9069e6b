"""Finds where the user wrote an fx node."""

import itertools
import re
from pathlib import PurePath

from torch import fx

from castiron._ir.graph import Origin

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
    return any(a.endswith("-packages") and b == "torch" for a, b in itertools.pairwise(file.parts))
