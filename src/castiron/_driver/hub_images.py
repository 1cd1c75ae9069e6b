"""Reads an image model of the Hub, and gives the file its preprocessing and labels."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from castiron._driver.job import Job, Request
from castiron._format.bundle import Method
from castiron._frontends.hub.repository import hub_kind, is_for_timm
from castiron._reference.model import Model
from castiron._support.distribution import require
from castiron._support.errors import CompileError, InputError
from castiron._support.hub import HubKind

if TYPE_CHECKING:
    from castiron._frontends.hub.image_source import ImageSource


def read_image_model(job: Job, read: Callable[[Job], Mapping[str, Model]]) -> Mapping[str, Model]:
    """`read` takes the job for its module. The user's own example and dynamic shapes stand."""
    request, batch = job.request, _named_batch(job.request)
    image = _load(request.source)
    args, shapes = request.args, request.dynamic_shapes if batch is None else None
    if _has_example(args, request.kwargs):
        image = image.for_call(args or (), request.kwargs or {}, shapes is not None)
    else:
        example, usual = image.usual_call(1 if batch is None else batch, request.kwargs)
        args, shapes = (example,), usual if shapes is None else shapes
    if image.preprocessing:
        job.attachments |= image.preprocessing.attachments()
    else:
        job.notes.append(
            "The program takes arrays and not images, since its preprocessing was left out: "
            f"{image.why_not}."
        )
    request = replace(request, source=image.module, args=args, dynamic_shapes=shapes)
    models = read(replace(job, request=request))
    job.attachments |= image.labels_for(models["forward"].method("forward"))
    return models


def for_verifying(source: Any, method: Method, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The module, and `args` or else an example that `method` takes."""
    if (kind := hub_kind(source)) and kind is not HubKind.IMAGE:
        raise InputError(
            f"{source} is {kind.value}, which is checked when it is compiled. To check its "
            "file again, use `castiron-run --self-test`"
        )
    image = _load(source)
    if _has_example(args, kwargs):
        return image.module, args
    dims, shape = method.inputs[0].shape if method.inputs else (), list(image.shape)
    if len(dims) == len(shape) and dims[1].upper == shape[1]:
        shape = [
            min(max(size, dim.lower), dim.upper) for size, dim in zip(shape, dims, strict=True)
        ]
    return image.module, (image.example(shape),)


def _named_batch(request: Request) -> Any:
    """None if `dynamic_shapes` is torch.export's, which goes by arguments and their axes."""
    shapes = request.dynamic_shapes
    if not isinstance(shapes, Mapping):
        return None
    if "batch" not in shapes and not any(isinstance(x, int | range) for x in shapes.values()):
        return None
    if shapes.keys() != {"batch"} or _has_example(request.args, request.kwargs):
        raise CompileError(
            "Of an image model's dimensions, only the batch can be given by name, as in --dim "
            "batch=1..8, and then with no example. For other sizes, give an example and "
            "torch.export's dynamic_shapes."
        )
    return shapes["batch"]


def _has_example(args: Any, kwargs: Any) -> bool:
    is_named = any(isinstance(x, Tensor | np.ndarray) for x in (kwargs or {}).values())
    return is_named or not (args is None or (isinstance(args, tuple | list) and not args))


def _load(source: str | os.PathLike[str]) -> "ImageSource":
    require("Compiling an image model", "vision", "PIL")
    if is_for_timm(name := os.fsdecode(source)):
        require("Compiling a model of timm", "timm", "timm")
        from castiron._frontends.hub import timm_images

        return timm_images.load(name)
    from castiron._frontends.hub import transformers_images

    return transformers_images.load(name)
