"""Measure the docs' figures, and print their tables. A second run does only what is missing."""

import argparse
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import cache, machine
from harness.cli import progress
from harness.process import child_environment

# Each follows `python -m`, and `{}` is the folder of results. Some read what earlier ones left.
COMMANDS = {
    "reference": "benchmarks --reuse --seconds 6 --save {}/reference.json",
    "held-out": "sweep.race --held-out --reuse --save {}/held-out.json",
    "chart": "benchmarks.chart {}/reference.json {}/held-out.json",
    "start-up": "benchmarks.startup --reuse",
    "cores": "benchmarks.cores --reuse",
    "avx2": "benchmarks --target x86_64-v3 --engines openvino castiron --reuse",
    "float16": "benchmarks.float16 --seconds 1.5",
    "float16-avx2": "benchmarks.float16 --seconds 1.5 --target x86_64-v3",
    "bfloat16": "benchmarks --precision bfloat16 --reuse --seconds 3",
    "bfloat16-own": "benchmarks.float16 --precision bfloat16 --seconds 1.5 --models yolov8n"
    " yolo11n-pose efficientdet-d0 segresnet resnet50 mobilenetv2 vit-s distilbert",
    "int8": "benchmarks --quantize int8 --reuse",
    "int8-dynamic": "benchmarks --quantize int8-dynamic --reuse",
    "int8-own": "benchmarks.int8 --reuse --seconds 2",
    "int8-own-avx2": "benchmarks.int8 --reuse --seconds 2 --target x86_64-v3",
    "agreement": "benchmarks.agreement --reuse",
    "costs": "benchmarks.costs --no-scan",
    "language": "benchmarks.language --rounds 2",
    "rounding": "benchmarks.language.rounding",
    "streams": "benchmarks.language.streams",
    "server": "benchmarks.server --native",
    "server-memory": "benchmarks.server.memory",
    "embedding": "benchmarks.embedding --threads 2 --rounds 2",
    "reranking": "benchmarks.embedding --threads 2 --rounds 2 --count 128 --rerank"
    " --model cross-encoder/ms-marco-MiniLM-L6-v2",
    "speech": "benchmarks.speech --threads 2 --rounds 2",
    "batches": "benchmarks.batch --reuse --seconds 2",
    "detection": "benchmarks.detection",
    "detector": "benchmarks.detection fasterrcnn_mobilenet_v3_large_320_fpn",
    "recurrent": "benchmarks.recurrent",
    "spectrograms": "benchmarks.spectrogram --seconds 0.8",
    "linalg": "benchmarks.linalg",
    "convention": "benchmarks.convention",
    "web": "benchmarks.web --host node --seconds 1",
    "web-first-calls": "benchmarks.web --host node --seconds 1 --tiered --threads 1",
    "ultralytics": "benchmarks.yolo_predict",
    "ultralytics-dynamic": "benchmarks.yolo_predict --dynamic --models yolo11n-pose",
    "torch-compile": "benchmarks.torch_compile --threads 1 --engines eager inductor backend",
    "executorch": "benchmarks.delegate",
    "exporting": "benchmarks.onnx_files",
    "compile-memory": "benchmarks.language.memory",
    "compile-memory-float16": "benchmarks.language.memory --precision float16",
    "compile-memory-w8": "benchmarks.language.memory --quantize w8",
    "compile-memory-w4": "benchmarks.language.memory --quantize w4",
    "sweep": "sweep --stale",
    "sweep-times": "sweep --time",
    "from-onnx": "sweep.from_onnx --again",
    "from-onnx-times": "sweep.from_onnx --time",
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.all", description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps each part's tables and its log")
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(COMMANDS)} (default: all)"
    )
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in COMMANDS]:
        parser.error(f"there is no part {unknown[0]!r}")
    chosen = {part: COMMANDS[part] for part in options.parts or COMMANDS}
    try:
        failed = measure(chosen, options.folder)
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")
    for part in failed:
        progress(f"{part} failed: see {options.folder / part}.log")
    return bool(failed)


def measure(commands: Mapping[str, str], folder: Path) -> Sequence[str]:
    """Print each part's tables, after making those that are missing. Return the parts that fail."""
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for part, command in commands.items():
        _check_origin(folder)
        tables = folder / f"{part}.md"
        if not tables.exists():
            progress(f"{part}: running")
            start = time.monotonic()
            _run(command, tables)
            progress(f"{part}: {(time.monotonic() - start) / 60:.1f} minutes")
        if tables.exists():
            print(f"## {part}\n\n{tables.read_text()}", flush=True)
        else:
            failed.append(part)
    return failed


def _check_origin(folder: Path) -> None:
    origin, now = folder / "origin.txt", f"{machine.cpu_name()}\n{cache.source_digest()}\n"
    if not origin.exists():
        origin.write_text(now)
    if origin.read_text() != now:
        sys.exit(f"{folder} has results of another CPU, or another castiron. Give a new folder.")


def _run(command: str, tables: Path) -> None:
    """What a command prints becomes `tables` if it succeeds, and else ends its log."""
    words = [word.format(tables.parent) for word in command.split()]
    with tables.with_suffix(".log").open("w") as log:
        done = subprocess.run(
            [sys.executable, "-m", *words],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=child_environment(),
        )
        if done.returncode:
            log.write(done.stdout)
            return
    partial = tables.with_suffix(".partial")
    partial.write_text(f"`python -m {command.replace('{}/', '')}`\n\n{done.stdout}")
    partial.replace(tables)


if __name__ == "__main__":
    sys.exit(main())
