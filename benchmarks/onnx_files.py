"""Export the reference models to ONNX, and check the files in ONNX Runtime and OpenVINO."""

import os
import sys
import tempfile
from pathlib import Path

import onnx

import castiron
from benchmarks import files
from benchmarks.engines import ONNX, onnxruntime, openvino
from benchmarks.models import MODELS
from benchmarks.options import parse_models
from harness.markdown import table
from harness.process import NO_TELEMETRY


def check(name: str, path: Path) -> tuple[bool, list[object]]:
    """The answers are for an input that the export never saw."""
    reference, answers = MODELS[name], files.answers(name)
    model, args = reference.build(), reference.inputs()
    castiron.export(model, args, outputs=reference.outputs, to="onnx", path=path)
    onnx.checker.check_model(path, full_check=True)
    ours, theirs = (len(onnx.load(x).graph.node) for x in (path, files.peer_file(name, ONNX)))
    verdicts = [
        answers.check(list(engine.load(path, 1)(*answers.inputs)))
        for engine in (onnxruntime, openvino)
    ]
    errors = (f"{error:.1e}{'' if is_right else ' (wrong)'}" for is_right, error in verdicts)
    return ours <= theirs and all(x for x, _ in verdicts), [name, ours, theirs, *errors]


if __name__ == "__main__":
    names = parse_models("benchmarks.onnx_files", __doc__, MODELS)
    os.environ.update(NO_TELEMETRY)
    with tempfile.TemporaryDirectory() as folder:
        found = [check(name, Path(folder, "model.onnx")) for name in names]
    header = ["model", "nodes", "with torch.onnx.export", "error in ONNX Runtime", "in OpenVINO"]
    print(table(header, [row for _, row in found]))
    sys.exit(not all(passed for passed, _ in found))
