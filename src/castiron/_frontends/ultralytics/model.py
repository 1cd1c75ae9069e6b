"""An Ultralytics model, as a module and an example for the PyTorch front end."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from ultralytics.nn.autobackend import check_class_names

from castiron._format.bundle import Bundle
from castiron._frontends.ultralytics.images import images_for, only_example
from castiron._frontends.ultralytics.network import open_network
from castiron._frontends.ultralytics.preprocessing import (
    UNKNOWN_TRANSFORMS,
    is_centre_crop,
    preprocessing_of,
)
from castiron.ultralytics._metadata import Metadata
from castiron.vision._labels import Labels


@dataclass(frozen=True)
class Yolo:
    network: nn.Module
    args: tuple[Tensor]
    dynamic_shapes: dict[str, Any] | None
    attachments: dict[str, bytes]
    notes: list[str]


def read_yolo(source: Any, args: Any, kwargs: Mapping[str, Any] | None, shapes: Any) -> Yolo:
    example = only_example(args, kwargs)
    network, metadata = open_network(source)
    channels = network.yaml.get("channels", 3)
    images = images_for((1, channels, *metadata.imgsz), metadata.stride, example, shapes)
    metadata = replace(metadata, imgsz=images.size)

    names = tuple(name for _, name in sorted(check_class_names(network.names).items()))
    is_classifier = metadata.task == "classify"
    labels = Labels(names, "output" if is_classifier else None, activation=None)
    transforms = getattr(network, "transforms", None) if is_classifier else None
    attachments = metadata.attachments() | labels.attachments()
    if preprocessing := preprocessing_of(metadata, channels, transforms):
        attachments |= preprocessing.attachments()
    notes = [UNKNOWN_TRANSFORMS] if transforms and not is_centre_crop(transforms) else []
    dims = {"x": images.dims} if images.dims else None
    return Yolo(network, (images.example,), dims, attachments, notes)


def as_compiled(
    bundle: Bundle, source: Any, args: Any, kwargs: Mapping[str, Any] | None
) -> tuple[nn.Module, tuple[Tensor]]:
    """The network with the head that `bundle` has, and an example that both take."""
    example, compiled = only_example(args, kwargs), Metadata.read(bundle.attachments)
    network, metadata = open_network(source, compiled)
    batch = max(bundle.methods[0].inputs[0].shape[0].lower, 1) if compiled else 1
    shape = (batch, network.yaml.get("channels", 3), *(compiled or metadata).imgsz)
    return network, (images_for(shape, metadata.stride, example, None).example,)
