"""Compile ResNet-50 to a .iron file, and classify a photograph with that file."""

import argparse
import importlib.resources
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

# The model hub's client reads this when it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import huggingface_hub
import numpy as np
import timm
import torch
from PIL import Image

import castiron

MODEL = "resnet50.a1_in1k"
# "Chelsea the cat", by Stefan van der Walt (CC0), which scikit-image ships.
CAT = Path(str(importlib.resources.files("skimage") / "data" / "chelsea.png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, default=CAT, help="default: a cat")
    parser.add_argument("-o", "--output", type=Path, default=Path("resnet50.iron"))
    options = parser.parse_args()

    Image.open(options.photo).close()  # a mistyped name should not wait for the compile
    with tempfile.TemporaryDirectory() as scratch:
        folder = trained_model() or seeded_model(Path(scratch))
        started = time.perf_counter()
        castiron.compile(folder).save(options.output)
        seconds, megabytes = time.perf_counter() - started, options.output.stat().st_size / 1e6
        print(f"Compiled to {options.output} ({megabytes:.0f} MB) in {seconds:.0f} s.")
        original = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()

    model = castiron.vision.load(options.output)
    print(f"\n{options.photo.name} shows:")
    for label, probability in model.classify(options.photo):
        print(f"  {probability:6.1%}  {label}")
    compare(options.output, original, model.preprocess(options.photo))


def trained_model() -> Path | None:
    """Its folder. `castiron.compile("hf:timm/NAME")` would download it too, but has no fallback."""
    repository, names = f"timm/{MODEL}", ("config.json", "model.safetensors")
    try:
        files = [huggingface_hub.try_to_load_from_cache(repository, name) for name in names]
        if not all(isinstance(file, str) for file in files):
            # One request first, since a download spends a long time retrying.
            url = huggingface_hub.hf_hub_url(repository, names[0])
            huggingface_hub.get_hf_file_metadata(url, timeout=10)
            files = [huggingface_hub.hf_hub_download(repository, name) for name in names]
    except Exception as failure:  # the client's errors have no common base
        print(f"Cannot download {repository} ({type(failure).__name__}): is there a network?")
        return None
    print(f"Using {repository}, trained on ImageNet.")
    return Path(files[0]).parent


def seeded_model(folder: Path) -> Path:
    print("Using ResNet-50 with seeded random weights instead, so its labels mean nothing.")
    torch.manual_seed(0)
    model = timm.create_model(MODEL, zero_init_last=False)
    # With batch norm's default statistics, most layers would hardly affect the answer.
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224)], model)
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return folder


def compare(path: Path, original: torch.nn.Module, pixels: np.ndarray) -> None:
    threads, x = torch.get_num_threads(), torch.from_numpy(pixels)
    program = castiron.load(path, threads=threads)
    ours, scores = milliseconds(lambda: program(pixels)), program(pixels)
    with torch.inference_mode():
        theirs, expected = milliseconds(lambda: original(x)), original(x).numpy()
    error = np.abs(scores - expected).max() / np.abs(expected).max()
    print(f"\nError against PyTorch: {error:.1e} of the largest score")
    print(f"Latency at threads={threads}: castiron {ours:.1f} ms, PyTorch {theirs:.1f} ms")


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
