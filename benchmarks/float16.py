"""Time castiron's 16-bit floats against its float32, and compare its noise with the type's own."""

import argparse
import inspect
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import castiron
from castiron._reference.answers import decibels
from harness import cache, machine
from harness.cli import add_output_options, progress, publish
from harness.markdown import table
from harness.timing import medians

if TYPE_CHECKING:
    from torch import Tensor, nn

_ROUNDS, _TURN_SECONDS = 3, 0.02
_TOKENS = 128
_TEXT_MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert-sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
_TRANSFORMERS = ("vit-s", "distilbert", *_TEXT_MODELS)
_OTHERS = ("resnet50", "mobilenetv2", "yolov8n", "yolo11n-pose", "efficientdet-d0", "segresnet")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.float16", description=__doc__)
    names = [*_TRANSFORMERS, *_OTHERS]
    parser.add_argument("--models", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--precision", choices=("float16", "bfloat16"), default="float16")
    parser.add_argument("--target", default="native", help="default: native")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2][: machine.cpu_count()])
    parser.add_argument("--seconds", type=float, default=3, help="for each row's times")
    add_output_options(parser)
    options = parser.parse_args()

    folders = {name: _compiled(name, options.target, options.precision) for name in options.models}
    results = {name: _measure(folder, options) for name, folder in folders.items()}
    speeds = [f"speed-up, {count} thread{'s' * (count > 1)}" for count in options.threads]
    header = ["model", *speeds, "file, of float32's", "castiron dB", "rounded model dB"]
    rows = [
        [name, *(f"{x:.2f}" for x in (*row["speed_ups"], row["size"]))]
        + [f"{row[key]:.1f}" for key in ("decibels", "rounded_decibels")]
        for name, row in results.items()
    ]
    by_threads = zip(*(results[x]["speed_ups"] for x in results if x in _TRANSFORMERS), strict=True)
    if means := [f"{statistics.geometric_mean(each):.2f}" for each in by_threads]:
        rows.append(["transformers' geometric mean", *means, "", "", ""])
    publish(options, [machine.describe(options.target, ["torch"]), table(header, rows)], results)


def _measure(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    arrays = np.load(folder / "arrays.npz")
    files = [folder / f"{x}.iron" for x in ("float32", options.precision)]
    x, speed_ups = arrays["input"], []
    for threads in options.threads:
        calls = [partial(castiron.load(file, threads), x) for file in files]
        exact, halved = medians(calls, _TURN_SECONDS, _ROUNDS, options.seconds)
        speed_ups.append(exact / halved)
    return {
        "speed_ups": speed_ups,
        "size": files[1].stat().st_size / files[0].stat().st_size,
        "decibels": decibels(calls[1](), arrays["exact"]),
        "rounded_decibels": decibels(arrays["rounded"], arrays["exact"]),
    }


def _compiled(name: str, target: str, half: str) -> Path:
    """The files are kept, so that a second run costs only the timing."""
    facts = (inspect.getsource(sys.modules[__name__]), cache.source_digest(), machine.cpu_name())
    folder = cache.root("benchmarks") / f"{half}-{name}" / cache.digest(target, *facts)
    return cache.fill(folder, partial(_compile, name, target, half))


def _compile(name: str, target: str, half: str, folder: Path) -> None:
    """The table shows whether the answers are right."""
    import torch

    from castiron._reference.torch_private import pytree

    class FirstResult(torch.nn.Module):
        def __init__(self, model: "nn.Module") -> None:
            super().__init__()
            self.model = model

        def forward(self, x: "Tensor") -> Any:
            return pytree.tree_leaves(self.model(x))[0]

    progress(f"{name}: compiling")
    inner, example, unseen = _model(name)
    model = FirstResult(inner).eval()
    for precision in ("float32", half):
        program = castiron.compile(
            model, (example,), target=target, precision=precision, verify=False
        )
        program.save(folder / f"{precision}.iron")
    dtype = getattr(torch, half)
    with torch.no_grad():
        exact = model(unseen)
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d):
                layer.weight.copy_(layer.weight.to(dtype))
                layer.register_forward_pre_hook(lambda _, xs: xs[0].to(dtype).float())
        np.savez(folder / "arrays.npz", input=unseen, exact=exact, rounded=model(unseen))


def _model(name: str) -> tuple["nn.Module", "Tensor", "Tensor"]:
    """With its example, and an input that the compile does not see."""
    import torch
    import transformers

    from benchmarks.models import MODELS

    if name in MODELS:
        return MODELS[name].build(), MODELS[name].inputs(0)[0], MODELS[name].inputs(1)[0]
    model = transformers.AutoModel.from_pretrained(_TEXT_MODELS[name], dtype=torch.float32)
    model.config.use_cache = False
    tokenizer = transformers.AutoTokenizer.from_pretrained(_TEXT_MODELS[name])
    options = {"max_length": _TOKENS, "truncation": True, "return_tensors": "pt"}
    example, unseen = (tokenizer(text, **options)["input_ids"] for text in _texts())
    return model, example, unseen


def _texts() -> tuple[str, str]:
    """Prose that comes with Python."""
    from pydoc_data.topics import topics

    return topics["objects"], topics["exceptions"]


if __name__ == "__main__":
    main()
