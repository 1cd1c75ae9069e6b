"""`castiron.export`: the model in a form that needs no castiron runtime."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from castiron._driver.compile import compile
from castiron._support.distribution import require_compiler
from castiron._support.errors import CompileError

if TYPE_CHECKING:
    from castiron._driver.compile import Source

FORMATS = ("c", "web", "onnx", "pte")


def export(
    source: "Source | Mapping[str, Source]",
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    to: str,
    path: str | os.PathLike[str],
    name: str | None = None,
    backend: str | None = None,
    etrecord: str | os.PathLike[str] | None = None,
    **options: Any,
) -> None:
    """Writes a model in another form, having checked that it gives PyTorch's answers.

    `source`, `args`, `kwargs` and the `options` are those of `compile`. `path` is written whole or
    not at all.

    With `to="c"`, `path` is a folder for C source. `name` starts the name of every file and
    function; by default it is the folder's. `target` may be `wasm32` or `armv7` too.

    With `to="web"`, `path` is a folder for an ES module, its types, its WebAssembly and weights.

    With `to="onnx"`, `path` is an ONNX model. Weights past 2 GiB go to a file beside it.

    With `to="pte"`, `path` is an ExecuTorch program for `backend`: `xnnpack` (the default),
    `portable`, `qnn` or `nxp`. `etrecord` is where to write its ETRecord.
    """
    if to not in FORMATS:
        raise CompileError(f"There is no format {to!r}. Choose from: {', '.join(FORMATS)}.")
    for option, value, owner in (
        ("name", name, "c"),
        ("backend", backend, "pte"),
        ("etrecord", etrecord, "pte"),
    ):
        if value is not None and to != owner:
            raise CompileError(f"Only an export to {owner} takes {option}.")
    if options.get("delegates"):
        raise CompileError("Only a .iron file holds delegates' regions. Use castiron.compile.")
    if "cuda" in str(options.get("target")):
        raise CompileError("Only a .iron file holds code for a GPU. Use castiron.compile.")
    given = inspect.signature(compile).bind(source, args, kwargs, **options)
    given.apply_defaults()
    require_compiler("Exporting")
    from castiron._driver.job import Request

    request = Request(**given.arguments)
    if to == "c":
        from castiron._driver.export_c import export_c

        export_c(request, path, name)
    elif to == "web":
        from castiron._driver.export_web import export_web

        export_web(request, path)
    elif to == "onnx":
        from castiron._support.onnx_packages import require_onnx

        require_onnx("Exporting to ONNX")
        from castiron._driver.export_onnx import export_onnx

        export_onnx(request, path)
    else:
        from castiron._interop.pte import require_executorch

        require_executorch("Exporting a .pte")
        from castiron._driver.export_pte import export_pte

        export_pte(request, path, backend, etrecord)
