"""Reads an Ultralytics checkpoint, which pickles whole modules, with torch's restricted unpickler.

That unpickler lets a file call any class that is allowed, and some of Ultralytics' constructors
evaluate text or download weights. So it is only given stand-ins, which hold an object's attributes.
Each becomes an instance of its real class once the file has been read, if its attributes are only
data and layers.
"""

import contextlib
import importlib
import inspect
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn, serialization
from torchvision.transforms import InterpolationMode

from castiron._frontends.torch.advice import summary
from castiron._frontends.torch.files import checked_code
from castiron._support.errors import CompileError

# A name is allowed if it is a layer of one of these packages, or one of the image transforms.
_PACKAGES = (
    "torch.nn.modules.",
    "torchvision.models.",
    "torchvision.ops.",
    "ultralytics.nn.modules.",
    "ultralytics.nn.tasks.",
)
_TRANSFORMS = {
    f"torchvision.transforms.transforms.{name}"
    for name in ("CenterCrop", "Compose", "Normalize", "Resize", "ToTensor")
}
_RENAMED = {
    "ultralytics.nn.modules.block.Silence": "torch.nn.modules.Identity",
    "ultralytics.nn.tasks.YOLOv10DetectionModel": "ultralytics.nn.tasks.DetectionModel",
}
# What training leaves behind, and no prediction reads. These stay stand-ins.
_LEFTOVERS = (
    "clip.",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
    "numpy.dtype",
    "numpy.ndarray",
    "pathlib.",
    "ultralytics.data.augment.",
    "ultralytics.models.utils.",
    "ultralytics.nn.distill_model.",
    "ultralytics.nn.text_model.",
    "ultralytics.utils.IterableSimpleNamespace",
    "ultralytics.utils.loss.",
    "ultralytics.utils.tal.",
    "ultralytics.yolo.",
)
# torch.fx writes the names of layers and tensors into Python source as they are.
_PLAIN_NAME = re.compile(r"(?!__)[\w-]+")
_IN_PYTHON = "If you trust it, load it in Python: castiron.compile(ultralytics.YOLO(path))."


class _StandIn:
    made: list["_StandIn"]  # each subclass has its own
    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any) -> Self:
        cls.made.append(instance := super().__new__(cls))
        instance.arguments, instance.state = arguments, {}
        return instance

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Method(NamedTuple):
    """A fused layer keeps a method of its own as its `forward`."""

    name: str


def read_checkpoint(path: str | os.PathLike[str]) -> tuple[nn.Module, dict[str, Any]]:
    """The network, and the settings that it was trained with."""
    try:
        saved = _unpickled(path)
    except CompileError:
        raise
    except zipfile.BadZipFile as error:
        raise CompileError(f"{path} is damaged: {error}.") from None
    except Exception as error:
        raise CompileError(
            f"PyTorch's restricted unpickler cannot read {path}: {summary(error)}\n{_IN_PYTHON}"
        ) from error
    saved = saved if isinstance(saved, dict) else {"model": saved}
    network = saved.get("ema") or saved.get("model")  # the average is what training validates
    if isinstance(network, _StandIn):  # distillation keeps a teacher beside the network
        network = network.state.get("_modules", {}).get("student_model")
    if not isinstance(network, nn.Module):
        raise CompileError(f"{path} has no model under 'model' or 'ema'. Write it with YOLO.save.")
    if saved.get("modelopt"):
        raise CompileError(
            f"{path} was trained with quantisation, which only NVIDIA's Model Optimizer can "
            'restore. Compile a float checkpoint, with quantize="int8" if you wish.'
        )
    settings = saved.get("train_args")
    return network, settings if isinstance(settings, dict) else {}


def _unpickled(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file, _with_nothing_allowed():
        checked_code(zipfile.ZipFile(file))
        file.seek(0)
        names = set(serialization.get_unsafe_globals_in_checkpoint(file)) - _FUNCTIONS.keys()
        classes = {name: _allowed_class(name) for name in names if not name.startswith(_LEFTOVERS)}
        if refused := sorted(name for name, found in classes.items() if found is None):
            raise CompileError(
                f"{path} needs {', '.join(refused)}, which is not among the layers of PyTorch and "
                f"of the installed Ultralytics, and could run any code. {_IN_PYTHON}"
            )
        stand_ins: dict[str, Any] = {name: type(name, (_StandIn,), {"made": []}) for name in names}
        serialization.add_safe_globals([(x, name) for name, x in (stand_ins | _FUNCTIONS).items()])
        file.seek(0)
        saved = torch.load(file, map_location="cpu", weights_only=True)
    for name, real in classes.items():
        for instance in stand_ins[name].made:
            _restore(instance, real)
    return saved


@contextlib.contextmanager
def _with_nothing_allowed() -> Iterator[None]:
    """The list is the whole process's, and Ultralytics may have put its real classes there."""
    before = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(before)


def _allowed_class(name: str) -> Any:
    name = _RENAMED.get(name, name)
    if not (name.startswith(_PACKAGES) or name in _TRANSFORMS):
        return None
    module, _, attribute = name.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError):
        return None
    return found if name in _TRANSFORMS or _is_layer(found) else None


def _is_layer(found: Any) -> bool:
    """Its bases count too: torchvision has a GraphModule, which runs source that it keeps."""
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        return False
    bases = (base for base in found.__mro__ if issubclass(base, nn.Module))
    return all(f"{base.__module__}.".startswith(_PACKAGES) for base in bases)


def _restore(instance: Any, real: type) -> None:
    """In place, since other objects already refer to it."""
    state = dict(instance.state)
    for place, hook in list(state.get("_forward_hooks", {}).items()):
        if type(hook).__name__.startswith(_LEFTOVERS):  # distillation records features with one
            del state["_forward_hooks"][place]
    _check_state(state, real)
    vars(instance).clear()
    instance.__class__ = real
    for key, value in state.items():
        if isinstance(value, _Method):
            state[key] = getattr(instance, value.name)
    if isinstance(instance, nn.Module):
        instance.__setstate__(state)  # it fills in what an older PyTorch did not save
    else:
        vars(instance).update(state)


def _check_state(state: dict[str, Any], real: type) -> None:
    """The file may choose layers, but not what their methods, copying or tracing will call."""
    tables = [state.get(name, {}) for name in ("_modules", "_parameters", "_buffers")]
    for name in (name for table in (state, *tables) for name in dict.keys(table)):
        if not _PLAIN_NAME.fullmatch(name):
            raise ValueError(f"a {real.__name__} has an attribute called {name!r}")
    for name, value in state.items():
        is_hook = name.endswith("_hooks") and bool(value)
        can_be_called = callable(value) or isinstance(value, _StandIn)
        if is_hook or (can_be_called and inspect.isroutine(getattr(real, name, None))):
            raise ValueError(f"it replaces the {name} of a {real.__name__}")


def _attribute(owner: Any, name: str) -> Any:
    """Pickle saves a method with `getattr`, and some releases of Python an enum's member too."""
    if owner is _interpolation:
        return InterpolationMode[name]
    if isinstance(owner, type) and issubclass(owner, _StandIn) and name == "forward":
        return None  # YOLOv8's first heads kept their base class's, which nothing calls now
    if isinstance(owner, _StandIn) and name in ("forward", "forward_fuse", "forward_split"):
        return _Method(name)
    raise ValueError(f"it reads the attribute {name!r} of an object")


def _interpolation(value: str) -> InterpolationMode:
    """With the class itself allowed, a file could rewrite its members for the whole process."""
    return InterpolationMode(value)


def _number(dtype: _StandIn, data: bytes) -> Any:
    return np.frombuffer(data, dtype.arguments[0])[0].item()


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "builtins.getattr": _attribute,
    "numpy.core.multiarray.scalar": _number,
    "numpy._core.multiarray.scalar": _number,
    "torchvision.transforms.functional.InterpolationMode": _interpolation,
}
