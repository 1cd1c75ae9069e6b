"""Compile ResNet-50 to a .iron file, and classify a photograph with that file."""

import argparse
import importlib.resources
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

# The model hub's client reads this when it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import huggingface_hub
import numpy as np
import timm
import torch
from PIL import Image, ImageOps

import castiron

MODEL = "resnet50.a1_in1k"
# "Chelsea the cat", by Stefan van der Walt (CC0), which scikit-image ships.
CAT = Path(str(importlib.resources.files("skimage") / "data" / "chelsea.png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, default=CAT, help="default: a cat")
    parser.add_argument("-o", "--output", type=Path, default=Path("resnet50.iron"))
    options = parser.parse_args()

    photo = open_photo(options.photo)
    model = trained_model() or seeded_model()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = prepare(photo)[None]

    started = time.perf_counter()
    castiron.compile(model, (torch.randn_like(x),)).save(options.output)
    seconds, megabytes = time.perf_counter() - started, options.output.stat().st_size / 1e6
    print(f"Compiled to {options.output} ({megabytes:.0f} MB) in {seconds:.0f} s.")

    threads, pixels = torch.get_num_threads(), x.numpy()
    program = castiron.load(options.output, threads=threads)
    scores = program(pixels)
    print(f"\n{options.photo.name} shows:")
    print_labels(scores[0])

    ours = milliseconds(lambda: program(pixels))
    with torch.inference_mode():
        theirs, expected = milliseconds(lambda: model(x)), model(x).numpy()
    error = np.abs(scores - expected).max() / np.abs(expected).max()
    print(f"\nError against PyTorch: {error:.1e} of the largest score")
    print(f"Latency at threads={threads}: castiron {ours:.1f} ms, PyTorch {theirs:.1f} ms")


def open_photo(path: Path) -> Image.Image:
    with Image.open(path) as photo:
        return ImageOps.exif_transpose(photo).convert("RGB")


def trained_model() -> torch.nn.Module | None:
    repository, name = f"timm/{MODEL}", "model.safetensors"
    try:
        weights = huggingface_hub.try_to_load_from_cache(repository, name)
        if not isinstance(weights, str):
            # One request first, since a download spends a long time retrying.
            url = huggingface_hub.hf_hub_url(repository, name)
            huggingface_hub.get_hf_file_metadata(url, timeout=10)
            weights = huggingface_hub.hf_hub_download(repository, name)
    except Exception as failure:  # the client's errors have no common base
        print(f"Cannot download {repository} ({type(failure).__name__}): is there a network?")
        return None
    print(f"Using {repository}, trained on ImageNet.")
    return timm.create_model(
        MODEL, pretrained=True, pretrained_cfg_overlay={"file": weights}
    ).eval()


def seeded_model() -> torch.nn.Module:
    print("Using ResNet-50 with seeded random weights instead, so its labels mean nothing.")
    torch.manual_seed(0)
    model = timm.create_model(MODEL, zero_init_last=False)
    # With batch norm's default statistics, most layers would hardly affect the answer.
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224)], model)
    return model.eval()


def print_labels(scores: np.ndarray) -> None:
    classes = timm.data.ImageNetInfo()
    chances, indices = torch.from_numpy(scores).softmax(0).topk(5)
    for chance, index in zip(chances.tolist(), indices.tolist(), strict=True):
        print(f"  {chance:6.1%}  {classes.index_to_description(index)}")


def milliseconds(call: Callable[[], object], repeats: int = 15) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)


if __name__ == "__main__":
    try:
        main()
    except (castiron.Error, OSError) as failure:
        sys.exit(f"classify: {failure}")
