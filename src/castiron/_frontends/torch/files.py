"""Reads a .pt2 or TorchScript file, in a process that has imported nothing of the model's."""

import contextlib
import importlib
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from castiron._frontends.kinds import Kind, kind_of_file
from castiron._frontends.torch.advice import summary
from castiron._reference.torch_private import loading_on_the_cpu, pytree
from castiron._support.errors import CompileError

# The nesting of arguments and results is JSON inside a JSON string.
_CONTAINER = re.compile(r'\\"type\\": \\"([^\\]+)\\"')

_CALL = re.compile(r"(?<![\w.])ops\.(\w+)\.(\w+)\(")  # an operator in TorchScript
_TARGET = re.compile(r'"target": "torch\.ops\.(\w+)\.(\w+)\.\w+"')


@dataclass
class _Record:
    """Stands in for a ModelOutput or a dataclass. Only the names of its fields matter."""

    children: list[Any]
    context: Any


pytree.register_pytree_node(
    _Record,
    lambda record: (record.children, record.context),
    lambda children, context: _Record(list(children), context),
    serialized_type_name="castiron.Record",
)


def load(path: Path) -> Any:
    kind = kind_of_file(path)
    if kind not in (Kind.EXPORTED_PROGRAM, Kind.TORCHSCRIPT):
        raise CompileError(f"{path} is not a .pt2 or TorchScript file, which is needed here.")
    is_script = kind is Kind.TORCHSCRIPT
    try:
        with path.open("rb") as file:
            code = checked_code(zipfile.ZipFile(file))
            if "ops.torchvision." in code:
                importlib.import_module("torchvision")
            _refuse_unknown_operators(path, (_CALL if is_script else _TARGET).findall(code))
            file.seek(0)
            if is_script:
                return torch.jit.load(file, map_location="cpu")
            with _standing_in(set(_CONTAINER.findall(code))), loading_on_the_cpu():
                return torch.export.load(file)
    except CompileError:
        raise
    except zipfile.BadZipFile as error:
        raise CompileError(f"{path} is damaged: {error}.") from None
    except OSError as error:
        raise CompileError(f"Cannot read {path}: {error.strerror or error}.") from None
    except ModuleNotFoundError as error:
        raise CompileError(f"{path} needs the package {error.name}. Install it.") from None
    except Exception as error:
        raise CompileError(
            f"Cannot load {path}: it is damaged, comes from another PyTorch, or uses a type "
            f"from a package that is not imported. PyTorch said: {summary(error)}"
        ) from error


def checked_code(archive: zipfile.ZipFile) -> str:
    """The graph's text. PyTorch checks no sums, and damaged weights would agree with themselves."""
    code = []
    for member in archive.infolist():
        if member.filename.endswith((".json", ".py")):
            if not member.CRC:  # zero where the writer was told to save itself the time
                del member.CRC
            code.append(archive.read(member).decode(errors="replace"))
        elif member.CRC:
            with archive.open(member) as contents:
                while contents.read(1 << 22):
                    pass
    return "".join(code)


def _refuse_unknown_operators(path: Path, operators: list[tuple[str, str]]) -> None:
    unknown = sorted(
        f"{space}::{name}"
        for space, name in set(operators)
        if not hasattr(getattr(torch.ops, space), name)
    )
    if not unknown:
        return
    if all(name.startswith("aten::") for name in unknown):
        fix = f"Export the model again with this PyTorch, {torch.__version__}."
    else:
        fix = (
            "Import the package that defines them, then call castiron.compile from Python. Or "
            "export the model with PyTorch's own operators in their place."
        )
    raise CompileError(
        f"{path} uses operators that are not registered: {', '.join(unknown)}. {fix}"
    )


@contextlib.contextmanager
def _standing_in(containers: set[str]) -> Iterator[None]:
    known = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    unknown = containers - known.keys()
    known.update(dict.fromkeys(unknown, _Record))
    try:
        yield
    finally:
        for name in unknown:
            if known[name] is _Record:  # loading may have imported the real one
                del known[name]
