"""`castiron.export`: the model in a form that needs no castiron runtime."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from castiron import _compile
from castiron._errors import CompileError

if TYPE_CHECKING:
    from castiron._compile import Source

FORMATS = ("c",)


def export(
    source: "Source | Mapping[str, Source]",
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    to: str,
    path: str | os.PathLike[str],
    name: str | None = None,
    **options: Any,
) -> None:
    """Writes a model in another form, having checked that it gives PyTorch's answers.

    `source`, `args`, `kwargs` and the `options` are those of `compile`.

    With `to="c"`, `path` is a folder for C source, written whole or not at all. `name` starts the
    name of every file and function; by default it is the folder's. `target` may be `wasm32` too.
    """
    if to not in FORMATS:
        raise CompileError(f"There is no format {to!r}. Choose from: {', '.join(FORMATS)}.")
    given = inspect.signature(_compile.compile).bind(source, args, kwargs, **options)
    given.apply_defaults()
    _compile.require_compiler("Exporting")
    from castiron._export.c import export_c
    from castiron._pipeline import Request

    export_c(Request(**given.arguments), path, name)
