"""A delegate whose provider or package is missing says so, and nothing runs in its place."""

import importlib.util
from dataclasses import replace

import pytest
import torch
from torch import nn

import castiron
from castiron._runtime.program import describe, from_bundle
from castiron._support.onnx_packages import onnx_runtime
from castiron.delegates import Delegate, OnnxRuntime, Qnn, Xnnpack

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
MODEL, EXAMPLE = nn.Linear(4, 3).eval(), (torch.ones(2, 4),)


@pytest.fixture
def cuda_without_its_libraries(monkeypatch):
    """ONNX Runtime lists the provider, fails to load it, and takes the CPU."""
    runtime = onnx_runtime()
    start = runtime.InferenceSession
    monkeypatch.setattr(runtime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(
        runtime,
        "InferenceSession",
        lambda model, options, _, **more: start(model, options, [CPU], **more),
    )


@pytest.mark.usefixtures("cuda_without_its_libraries")
@pytest.mark.parametrize("providers", [[CUDA], [CUDA, CPU]])
def test_a_provider_that_fails_to_load_stops_the_compile(providers):
    with pytest.raises(castiron.CompileError, match=f"failed to load {CUDA}"):
        castiron.compile(MODEL, EXAMPLE, delegates=[OnnxRuntime(providers=providers)])


def test_a_provider_that_fails_to_load_stops_the_load(tmp_path, request):
    program = castiron.compile(MODEL, EXAMPLE, delegates=[OnnxRuntime(require_full=True)])
    bundle = describe(program).bundle
    ((name, payload),) = bundle.regions
    region = (name, bytes(payload).replace(CPU.encode(), CUDA.encode(), 1))
    from_bundle(replace(bundle, regions=(region,))).save(path := tmp_path / "cuda.iron")
    request.getfixturevalue("cuda_without_its_libraries")
    with pytest.raises(castiron.LoadError, match=f"failed to load {CUDA}"):
        castiron.load(path)


class Vision(Delegate):
    name, packages = "test-vision", ("cv2",)


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        (Xnnpack, r"pip install 'torch<[\d.]+,>=[\d.]+' 'executorch<[\d.]+,>=[\d.]+'"),
        (Qnn, r"pip install 'onnxruntime>=[\d.]+' onnxruntime-qnn"),
        (Vision, r"needs cv2\."),
    ],
)
def test_the_pip_command_names_distributions_and_versions(kind, ending, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(castiron.CompileError, match=f"{ending}$"):
        kind().check_machine()
