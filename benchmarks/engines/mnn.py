"""MNN, converted from the ONNX file and held to float32."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# Prefer speed to size, and keep GELU exact.
_OPTIONS = ("--optimizePrefer", "2", "--useGeluApproximation", "0")


def convert(source: Path, folder: Path) -> None:
    # This is the native converter. Importing MNN.tools.mnnconvert would have pip install a
    # logging client, which then reports each conversion to its makers.
    import _tools
    import onnx

    model, path = onnx.load(source), folder / "model.mnn"
    nodes = [new for node in model.graph.node for new in _spelled_out(node)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, plain := f"{scratch}/model.onnx")
        files = ["--modelFile", plain, "--MNNModel", str(path)]
        _tools.mnnconvert(["mnnconvert", "-f", "ONNX", *files, *_OPTIONS])
    if not path.exists():
        raise RuntimeError("MNN's converter wrote no file")
    names = [[port.name for port in ports] for ports in (model.graph.input, model.graph.output)]
    path.with_suffix(".json").write_text(json.dumps(names))


def _spelled_out(node: Any) -> list[Any]:
    """MNN lacks IsNaN, which PyTorch writes into attention, and approximates every Gelu."""
    from onnx.helper import make_node
    from onnx.numpy_helper import from_array

    is_exact_gelu = node.op_type == "Gelu" and all(x.s != b"tanh" for x in node.attribute)
    if node.op_type != "IsNaN" and not is_exact_gelu:
        return [node]
    (x,), (y,), nodes = node.input, node.output, []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(make_node(operator, inputs, [f"{y}/part{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    if is_exact_gelu:
        root, one, half = (
            add("Constant", value=from_array(np.float32(c))) for c in (2**0.5, 1.0, 0.5)
        )
        add("Mul", add("Mul", x, add("Add", add("Erf", add("Div", x, root)), one)), half)
    else:
        add("Not", add("Equal", x, x))
    nodes[-1].output[0] = y
    return nodes


def load(path: Path, threads: int) -> Callable[..., Any]:
    from MNN import expr, nn

    module = nn.load_module_from_file(
        str(path),
        *json.loads(path.with_suffix(".json").read_text()),
        runtime_manager=nn.create_runtime_manager(
            ({"backend": "CPU", "precision": "high", "numThread": threads},)
        ),
        shape_mutable=False,
        rearrange=True,
    )
    results: list[Any] = []

    def variable(x: np.ndarray) -> Any:
        if x.dtype == np.int64:  # which MNN lacks
            return expr.const(x.astype(np.int32), x.shape, expr.NCHW, expr.int)
        return expr.const(x, x.shape, expr.NCHW, expr.float)

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        # An array borrows its variable's memory, so that is kept until the next call.
        results[:] = (expr.convert(y, expr.NCHW) for y in module.forward([*map(variable, inputs)]))
        if not results:
            raise RuntimeError("MNN gave no results")
        return [y.read() for y in results]

    return run
