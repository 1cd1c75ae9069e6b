"""Checks castiron's ONNX of the reference models: `python -m benchmarks.onnx_files [MODEL...]`."""

import os
import sys
import tempfile
from pathlib import Path

import onnx

import castiron
from benchmarks import cache
from benchmarks.engines import ONNX, onnxruntime, openvino
from benchmarks.models import MODELS
from benchmarks.worker import _NO_TELEMETRY


def check(name: str, path: Path) -> bool:
    """The answers are for an input that the export never saw."""
    reference, answers = MODELS[name], cache.answers(name)
    model, args = reference.build(), reference.inputs()
    castiron.export(model, args, outputs=reference.outputs, to="onnx", path=path)
    onnx.checker.check_model(path, full_check=True)
    ours, theirs = (len(onnx.load(x).graph.node) for x in (path, cache.peer_file(name, ONNX)))
    verdicts = [
        answers.check(list(engine.load(path, 1)(*answers.inputs)))
        for engine in (onnxruntime, openvino)
    ]
    errors = (f"{error:.1e}{'' if is_right else ' (wrong)'}" for is_right, error in verdicts)
    print(f"| {name} | {ours} | {theirs} | {' | '.join(errors)} |", flush=True)
    return ours <= theirs and all(is_right for is_right, _ in verdicts)


if __name__ == "__main__":
    os.environ.update(_NO_TELEMETRY)
    print("| model | nodes | with torch.onnx.export | error in ONNX Runtime | in OpenVINO |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        passed = [check(name, Path(folder, "model.onnx")) for name in sys.argv[1:] or MODELS]
    sys.exit(not all(passed))
