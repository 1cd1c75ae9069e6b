"""Writes an ONNX model, and its weights if they go beside it, only once they have been checked."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import onnx

from castiron._interop.onnx.model import Model
from castiron._support.atomic_file import atomic_file, replace
from castiron._support.errors import CompileError
from castiron._support.temporary import temporary_folder


@contextlib.contextmanager
def drafted(model: Model, path: Path, notes: list[str]) -> Iterator[tuple[Path, int]]:
    """The model in a temporary folder, and its size. It goes to `path` if the block succeeds."""
    # Runtimes look for the weights beside the name that they are given, even if that is a link.
    beside = path.parent if model.is_large else None
    if beside and ((path.exists() and not path.is_file()) or not str(beside).isprintable()):
        raise CompileError(
            "Weights past 2 GiB go beside the model, so it must be a regular file, in a folder "
            "whose name is plain text."
        )
    with temporary_folder(beside) as folder:
        external = model.save(draft := Path(folder, "model.onnx"), path.name)
        _check_form(draft)
        yield draft, sum(file.stat().st_size for file in Path(folder).iterdir())
        with atomic_file(path) as file, draft.open("rb") as contents:
            shutil.copyfileobj(contents, file)
            if external:
                replace(external, weights := path.with_name(external.name))
                notes.append(f"The weights are in {weights}, which must stay beside the model.")


def _check_form(file: Path) -> None:
    try:
        onnx.checker.check_model(file, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as problem:
        raise CompileError(f"onnx.checker refuses the model: {problem}") from None
