"""Runs a copy of the model in ONNX Runtime, for the answers that a program must give."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

from castiron._frontends.onnx.context import Draw, Findings
from castiron._frontends.onnx.files import CODES, File
from castiron._frontends.onnx.reference_nodes import (
    all_nodes,
    pool_name,
    spell_out_sigmoids,
    sum_in_float64,
    take_draws_as_inputs,
    transform_in_float64,
)
from castiron._reference.draws import SameDraws
from castiron._reference.tensors import dtype_of, to_array
from castiron._support.onnx_packages import onnx_runtime

_USUAL_DRAW = 1 << 18  # numbers; making as many as the bounds allow would take long
_NUDGED_BYTES = 1 << 30  # a ModelProto holds 2 GiB
_MOST_NUDGES = 4  # units in the last place, which is what a long sum rounds by
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


class Session:
    """If it is `nudged`, each weight moves in its last digit, as by rounding."""

    def __init__(self, file: File, findings: Findings, nudged: bool = False) -> None:
        self._draws = findings.draws
        model = onnx.ModelProto()
        model.CopyFrom(file.proto)
        take_draws_as_inputs(model, findings.draws)
        transform_in_float64(model)
        sum_in_float64(model, findings.first_inputs)
        spell_out_sigmoids(model, findings.first_inputs)
        if nudged:
            _nudge_weights(file, model.graph)
        for tensor in _nested_tensors(model):
            _inline(tensor, file)
        self._session = _start(model, file)

    def run(
        self, outputs: Sequence[str], inputs: dict[str, Tensor], call: int, seed: int = 0
    ) -> list[np.ndarray]:
        """Any `seed` but 0 nudges the inputs."""
        arrays = {name: to_array(x.contiguous()) for name, x in inputs.items()}
        if seed:
            arrays = {name: _nudge(array, seed) for name, array in arrays.items()}
        wrap = onnx_runtime().OrtValue.ortvalue_from_numpy_with_onnx_type
        codes = {name: CODES[dtype_of(x.dtype)] for name, x in inputs.items()}

        def attempt(most: float) -> list[np.ndarray]:
            given = arrays | dict(_pools(self._draws, call, most))
            feed = {
                name: wrap(array, codes.get(name, TensorProto.FLOAT))
                for name, array in given.items()
            }
            return list(map(_array, self._session.run_with_ort_values(list(outputs), feed)))

        if any(draw.most > _USUAL_DRAW for draw in self._draws):
            with contextlib.suppress(Exception):
                return attempt(_USUAL_DRAW)
        return attempt(np.inf)


def _array(result: Any) -> np.ndarray:
    if result.element_type() == TensorProto.BFLOAT16:
        return torch.from_dlpack(result).float().numpy()
    return np.array(result.numpy())


def _start(model: onnx.ModelProto, file: File) -> Any:
    runtime = onnx_runtime()
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Its rewrites are a second opinion that is not wanted. But without the one that makes int8
    # weights unsigned, its integer kernels saturate on AVX2.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if any(_multiplies_integers(node.op_type) for node in all_nodes(model)):
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.add_session_config_entry("session.x64quantprecision", "1")
    for tensor in filter(_is_external, model.graph.initializer):
        file.external_bytes(tensor)  # which maps its file, if that is in the model's folder
    if mapped := file.external:
        lengths = list(map(len, mapped.values()))
        options.add_external_initializers_from_files_in_memory(
            list(mapped), list(mapped.values()), lengths
        )
    return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _multiplies_integers(name: str) -> bool:
    return any(part in name for part in ("Integer", "QLinear", "QGemm", "DynamicQuantize"))


def _is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _nested_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """All but the main graph's initializers. ONNX Runtime would look for their files itself."""
    sparse = list(model.graph.sparse_initializer)
    for node in all_nodes(model):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors, *attribute.g.initializer)
            sparse += (attribute.sparse_tensor, *attribute.g.sparse_initializer)
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def _inline(tensor: TensorProto, file: File) -> None:
    if _is_external(tensor):
        tensor.raw_data = bytes(file.external_bytes(tensor))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _nudge(array: np.ndarray, seed: int = 0) -> np.ndarray:
    """Whole numbers stay, since they may be masks, counts or scales."""
    if array.dtype.kind != "f":
        return array
    most = 1 if array.itemsize == 2 else _MOST_NUDGES
    steps = np.random.default_rng([array.size, seed]).integers(
        -most, most + 1, array.shape, np.int8
    )
    with np.errstate(all="ignore"):
        return np.where(array == np.round(array), array, array + steps * np.spacing(array))


def _nudge_weights(file: File, graph: onnx.GraphProto) -> None:
    room = _NUDGED_BYTES
    for tensor in graph.initializer:
        if tensor.data_type in _FLOATS and len(tensor.dims) > 1:
            array = file.array(tensor)
            if (room := room - array.nbytes) >= 0:
                tensor.CopyFrom(numpy_helper.from_array(_nudge(array), tensor.name))


def _pools(draws: Sequence[Draw], call: int, most: float) -> Iterator[tuple[str, np.ndarray]]:
    """A draw's numbers do not depend on its shape, so any shape can take the first of these."""
    for number, draw in enumerate(draws):
        with SameDraws(call, number):
            numbers = (torch.randn if draw.is_normal else torch.rand)(int(min(draw.most, most)))
        yield pool_name(draw.output), (numbers * draw.scale + draw.shift).numpy()
