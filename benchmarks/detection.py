"""Time torchvision's operators and whole detectors against torchvision itself."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import ops

import castiron
from benchmarks.detectors import detector, photograph
from harness.cli import add_output_options, progress, publish
from harness.markdown import table
from harness.timing import medians

_ROUNDS = 3
_TURN_SECONDS = 0.1

Case = tuple[nn.Module, tuple[Any, ...]]


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Tensor], **options: Any) -> None:
        super().__init__()
        self.function = partial(function, **options)

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors)


def _boxes(count: int) -> Tensor:
    corners = torch.rand(count, 2) * 600
    return torch.cat([corners, corners + 16 + torch.rand(count, 2) * 180], 1)


def _pooling(function: Callable[..., Tensor], channels: int = 256, **options: Any) -> Case:
    pool = _Call(function, output_size=7, spatial_scale=1 / 8, **options)
    return pool, (torch.randn(1, channels, 100, 100), nn.functional.pad(_boxes(300), (1, 0)))


def _deformable() -> Case:
    x, offsets, mask = (torch.randn(1, channels, 40, 40) for channels in (128, 18, 9))
    return ops.DeformConv2d(128, 128, 3, padding=1), (x, offsets, mask.sigmoid())


def _suppression(count: int, classes: int) -> Case:
    scores, labels = torch.randperm(count) / count, torch.randint(classes, (count,))
    return _Call(ops.batched_nms, iou_threshold=0.5), (_boxes(count), scores, labels)


_OPERATORS: dict[str, Callable[[], Case]] = {
    "roi_align": partial(_pooling, ops.roi_align, sampling_ratio=2),
    "roi_align_adaptive": partial(_pooling, ops.roi_align),
    "roi_pool": partial(_pooling, ops.roi_pool),
    "ps_roi_align": partial(_pooling, ops.ps_roi_align, 490, sampling_ratio=2),
    "ps_roi_pool": partial(_pooling, ops.ps_roi_pool, 490),
    "deform_conv2d": _deformable,
    "nms": partial(_suppression, 4000, 1),
    "batched_nms": partial(_suppression, 20_000, 80),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=list(_OPERATORS),
        help=f"any of {', '.join(_OPERATORS)}, or a detector such as maskrcnn_resnet50_fpn",
    )
    parser.add_argument("--threads", type=int, default=2)
    add_output_options(parser)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    results = {name: _measure(name, options.threads) for name in options.names}
    rows = [
        [name, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}"]
        for name, (theirs, ours) in results.items()
    ]
    publish(options, [table(["", "torchvision ms", "castiron ms", "speed-up"], rows)], results)


@torch.no_grad()
def _measure(name: str, threads: int) -> list[float]:
    """The program is checked against PyTorch as it is compiled."""
    progress(f"{name}: compiling and timing")
    torch.manual_seed(0)
    model, args = _OPERATORS[name]() if name in _OPERATORS else (detector(name), ([photograph(0)],))
    with tempfile.TemporaryDirectory() as folder:
        castiron.compile(model.eval(), args).save(path := Path(folder, "model.iron"))
        program = castiron.load(path, threads)
    calls = [partial(model, *args), partial(program, *args)]
    return [1e3 * seconds for seconds in medians(calls, _TURN_SECONDS, _ROUNDS)]


if __name__ == "__main__":
    main()
