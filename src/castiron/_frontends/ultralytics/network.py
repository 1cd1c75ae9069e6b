"""A copy of an Ultralytics model's network, set up as its `predict` would run it."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import ultralytics
from torch import nn
from ultralytics.nn.modules import Classify, Detect, RTDETRDecoder
from ultralytics.nn.tasks import BaseModel, guess_model_task
from ultralytics.utils import DEFAULT_CFG_DICT

from castiron._frontends.torch.advice import summary
from castiron._frontends.ultralytics.checkpoint import read_checkpoint
from castiron._support.errors import CompileError
from castiron.ultralytics._metadata import Metadata
from castiron.ultralytics._network import CompiledNetwork

_KEPT_SETTINGS = ("imgsz", "single_cls")  # from training, by a YOLO that is loaded
_LEAST_STRIDE = 32  # Ultralytics pads images to this, whatever the network needs


def open_network(source: Any, like: Metadata | None = None) -> tuple[Any, Metadata]:
    """`like` is from a file that was compiled from the model, and chooses the same head."""
    is_path = isinstance(source, str | os.PathLike)
    network, settings = _from_checkpoint(source) if is_path else _from_object(source)
    if not isinstance(network, BaseModel):
        raise CompileError(
            f"The model holds a {type(network).__name__}, which is no network of Ultralytics' own. "
            "Give the module itself, with example inputs: castiron.compile(model.model, (x,))."
        )
    settings = DEFAULT_CFG_DICT | settings
    if like:
        settings |= {"nms": not like.end2end, "max_det": like.max_det}
        settings |= {"agnostic_nms": like.agnostic_nms}
    try:
        return network, _set_up(network, settings)
    except (AttributeError, LookupError, TypeError, RuntimeError) as error:
        raise CompileError(
            f"The network cannot be set up as Ultralytics {ultralytics.__version__} would for "
            f"predict: {summary(error)}\nIt may be damaged, or come from another release."
        ) from error


def _set_up(network: Any, settings: Mapping[str, Any]) -> Metadata:
    network.cpu().float().eval().requires_grad_(False)
    head = network.model[-1]
    has_end2end_head = getattr(head, "one2one_cv2", None) is not None
    if has_end2end_head and head.cv2 is not None:
        head.end2end = settings["nms"] is False
    network.fuse(verbose=False)
    _for_export(head, settings)
    _unshare_activations(network)

    stride = max(int(network.stride.max()), _LEAST_STRIDE)
    return Metadata(
        task=getattr(network, "task", None) or guess_model_task(network),
        head=type(head).__name__,
        stride=stride,
        imgsz=_image_size(settings["imgsz"], stride),
        end2end=bool(getattr(head, "end2end", False)),
        has_end2end_head=has_end2end_head,
        max_det=getattr(head, "max_det", Metadata.max_det),
        agnostic_nms=bool(settings["agnostic_nms"]),
        single_cls=bool(settings["single_cls"]),
        kpt_shape=tuple(map(int, head.kpt_shape)) if hasattr(head, "kpt_shape") else None,
    )


def _from_object(model: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(model.model, str | os.PathLike | CompiledNetwork):
        raise CompileError(
            f"This model runs {model.model_name}, which is already exported. Compile the PyTorch "
            "model that it was made from."
        )
    # A predictor keeps its choice of head for later calls.
    kept = {"nms": model.predictor.args.nms} if model.predictor else {}
    return copy.deepcopy(model.model), kept | model.overrides


def _from_checkpoint(path: str | os.PathLike[str]) -> tuple[Any, dict[str, Any]]:
    network, trained_with = read_checkpoint(path)
    vars(network)["args"] = trained_with
    return network, {key: value for key, value in trained_with.items() if key in _KEPT_SETTINGS}


def _for_export(head: Any, settings: Mapping[str, Any]) -> None:
    """The head then returns only what `predict` reads, and forgets earlier calls' anchors."""
    if isinstance(head, Detect):
        head.export, head.dynamic, head.shape = True, True, None
        head.max_det = max(int(settings["max_det"]), Metadata.max_det)
        head.agnostic_nms = bool(settings["agnostic_nms"])
    elif isinstance(head, RTDETRDecoder):
        head.export, head.shapes, head.max_det = True, [], head.num_queries
    elif isinstance(head, Classify):
        head.export = True


def _unshare_activations(network: nn.Module) -> None:
    """With any module shared, torch.export loses the paths of fused layers, which users name."""
    for module in list(network.modules()):
        for name, child in module.named_children():
            if not child.state_dict():
                setattr(module, name, copy.deepcopy(child))


def _image_size(imgsz: Any, stride: int) -> tuple[int, int]:
    """Rounded up to the stride, as `predict` does."""
    sides = list(imgsz) if isinstance(imgsz, list | tuple) else [imgsz]
    if len(sides) not in (1, 2) or not all(isinstance(side, int) and side > 0 for side in sides):
        raise CompileError(f"The model's imgsz is {imgsz!r}. It needs a size, or [height, width].")
    return -(-sides[0] // stride) * stride, -(-sides[-1] // stride) * stride
