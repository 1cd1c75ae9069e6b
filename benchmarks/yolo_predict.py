"""Time whole `predict` calls of Ultralytics: on castiron, and on its own exports."""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from harness.process import NO_TELEMETRY

# Ultralytics and OpenVINO read these when they are imported.
os.environ.update(NO_TELEMETRY, YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")

import numpy as np
import onnxruntime
import torch
from ultralytics import YOLO

import castiron
from benchmarks.options import add_timing_options, common_parser
from benchmarks.yolo import photograph, seeded_yolo
from harness import cache
from harness.cli import exit_on_child_error, progress, publish
from harness.machine import describe, pick_cpus
from harness.markdown import table
from harness.process import Worker, in_child
from harness.timing import rounds, time_calls

SIZES = {
    "yolov8n": 640,
    "yolo11n-pose": 640,
    "yolo11n-seg": 640,
    "yolo11n-obb": 1024,
    "yolo11n-cls": 224,
    "yolo26n": 640,
}
_FILES = {"castiron": "model.iron", "OpenVINO": "model_openvino_model", "ONNX": "model.onnx"}
_PHOTOGRAPH = (720, 1280)
_ROUNDS = 4

_predict: Callable[[], Any]  # in a worker


def main() -> None:
    parser = common_parser("benchmarks.yolo_predict", __doc__, SIZES, list(SIZES))
    add_timing_options(parser, seconds=6)
    parser.add_argument(
        "--dynamic", action="store_true", help="every file takes any size, so images are rectangles"
    )
    options = parser.parse_args()
    with exit_on_child_error():
        folders = {name: _prepared(name, options) for name in options.models}
        results = [
            {"model": name, "threads": threads, "ms": _race(folder, threads, options.seconds)}
            for name, folder in folders.items()
            for threads in options.threads
        ]
    rows = []
    for each in results:
        ours, *peers = times = each["ms"].values()
        cells = (f"{ms:.1f}" for ms in times)
        rows.append([each["model"], str(each["threads"]), *cells, f"{min(peers) / ours:.2f}"])
    header = ["model", "threads", *(f"{engine}, ms" for engine in _FILES), "speed-up"]
    setup = describe(options.target, ["castiron", "ultralytics", "openvino", "onnxruntime"])
    publish(options, [setup, table(header, rows)], {"setup": setup, "results": results})


def _prepared(name: str, options: argparse.Namespace) -> Path:
    """The folder of the model's files, which are kept until castiron's source changes."""
    key = cache.digest(cache.source_digest(), options.target, options.dynamic)

    def write(folder: Path) -> None:
        progress(f"{name}: compiling and exporting")
        in_child(_write_files, name, folder, options.target, options.dynamic, fork=True)

    return cache.fill(cache.root("benchmarks") / "predict" / f"{name}-{key}", write)


def _write_files(name: str, folder: Path, target: str, is_dynamic: bool) -> None:
    size, checkpoint = SIZES[name], folder / "model.pt"
    model = seeded_yolo(f"{name}.yaml", size)
    model.ckpt = {"train_args": {"imgsz": size}}
    model.save(checkpoint)
    sizes = {"height": (64, size), "width": (64, size)} if is_dynamic else None
    program = castiron.compile(checkpoint, dynamic_shapes=sizes, target=target)
    program.save(folder / _FILES["castiron"])
    for kind in ("openvino", "onnx"):
        YOLO(checkpoint).export(format=kind, dynamic=is_dynamic)
    # It is kept, since a few of its pixels depend on the number of torch's threads.
    np.save(folder / "photograph.npy", image := photograph(*_PHOTOGRAPH))
    [result] = YOLO(checkpoint).predict(image, rect=is_dynamic)
    np.save(folder / "wanted.npy", _scores(result))


def _race(folder: Path, threads: int, seconds: float) -> dict[str, float]:
    """Each engine's median, in milliseconds. Each has a process, and they take turns."""
    wanted, times = np.load(folder / "wanted.npy"), {engine: [] for engine in _FILES}
    with ExitStack() as stack:
        workers = {}
        for engine, file in _FILES.items():
            workers[engine] = stack.enter_context(Worker(fork=True, cpus=pick_cpus(threads)))
            scores = workers[engine].call(_start, folder / file, threads)
            if scores.shape != wanted.shape or not np.allclose(scores, wanted, atol=1e-3):
                sys.exit(f"{engine} does not give PyTorch's results for {folder.name}.")
        for order in rounds(_FILES, _ROUNDS):
            for engine in order:
                times[engine] += workers[engine].call(_take_turn, seconds / _ROUNDS / len(_FILES))
    return {engine: 1e3 * statistics.median(taken) for engine, taken in times.items()}


def _start(path: Path, threads: int) -> np.ndarray:
    """Ultralytics has no options for its exports' threads or precision, so they are slipped in."""
    global _predict
    session = onnxruntime.SessionOptions()
    session.intra_op_num_threads = threads
    import openvino  # here, so that --help works without it

    make_session, make_core = onnxruntime.InferenceSession, openvino.Core

    def core() -> openvino.Core:
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        (made := make_core()).set_property("CPU", settings)
        return made

    with (
        mock.patch("onnxruntime.InferenceSession", lambda x, _, **k: make_session(x, session, **k)),
        mock.patch("openvino.Core", core),
    ):
        model = castiron.ultralytics.load(path, threads) if path.suffix == ".iron" else YOLO(path)
        _predict = partial(model.predict, np.load(path.with_name("photograph.npy")))
        _predict()
    torch.set_num_threads(min(threads, torch.get_num_threads()))  # Ultralytics has set its own
    return _scores(_predict()[0])


def _take_turn(seconds: float) -> list[float]:
    return time_calls(_predict, seconds)


def _scores(result: Any) -> np.ndarray:
    if result.probs is not None:
        return result.probs.data.numpy()
    return (result.boxes if result.obb is None else result.obb).conf.numpy()


if __name__ == "__main__":
    main()
