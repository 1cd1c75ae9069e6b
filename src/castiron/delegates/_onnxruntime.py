"""ONNX Runtime, with any of its execution providers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from castiron._ir.graph import Graph, TensorType, Value
from castiron._runtime.registry import Runner
from castiron._support.dtypes import DType
from castiron._support.errors import CompileError, LoadError
from castiron._support.onnx_packages import onnx_runtime, require_onnx
from castiron.delegates._from_onnx import FromOnnx
from castiron.delegates._region import Region


@dataclass(frozen=True, kw_only=True)
class OnnxRuntime(FromOnnx):
    """Each of `providers` is a name, or a name and its options, as ONNX Runtime takes them."""

    name = "onnxruntime"
    packages = ("onnxruntime",)

    providers: Sequence[Any] = ("CPUExecutionProvider",)

    def check_machine(self) -> None:
        super().check_machine()
        require_onnx(f"The delegate {self.name!r}")
        try:
            _session(_identity(), self._providers(), 1)
        except LoadError as problem:
            raise CompileError(str(problem)) from None

    def compile(self, region: Region) -> bytes:
        from castiron._interop.onnx.saturation import with_safe_pairs

        model = Region(with_safe_pairs(region._graph)).onnx(self.precision)
        return with_header(self._providers(), model)

    @staticmethod
    def load(payload: bytes, threads: int) -> Runner:
        header, model = header_and_model(payload)
        return runner(_session(model, list(map(tuple, header)), threads))

    def _providers(self) -> list[Any]:
        try:
            pairs: list[Any] = [(x, {}) if isinstance(x, str) else x for x in self.providers]
            if pairs and not isinstance(self.providers, str):
                return [(str(name), {k: str(v) for k, v in own.items()}) for name, own in pairs]
        except (TypeError, ValueError, AttributeError):
            pass
        raise CompileError(f"providers lists names, or names with options; got {self.providers!r}.")


def _session(model: bytes, providers: Sequence[Any], threads: int) -> Any:
    """Raises LoadError unless each of `providers` has started."""
    runtime, names = onnx_runtime(), [name for name, _ in providers]
    have = runtime.get_available_providers()
    if missing := [name for name in names if name not in have]:
        raise LoadError(f"This ONNX Runtime has no {missing[0]}, only {', '.join(have)}.")
    try:
        session = runtime.InferenceSession(
            model, session_options(threads), providers, enable_fallback=False
        )
    except Exception as failure:  # its exceptions share no other base
        raise LoadError(f"ONNX Runtime cannot start {', '.join(names)}: {failure}") from None
    # Even with no fallback, it only logs that a provider's library is missing, and takes the CPU.
    if failed := [name for name in names if name not in session.get_providers()]:
        raise LoadError(
            f"ONNX Runtime failed to load {failed[0]}, and would run without it. Its log on stderr "
            "gives the cause. Install the driver and the libraries that this provider needs, or "
            "compile with other providers."
        )
    return session


def _identity() -> bytes:
    """A model for trying the providers before any work."""
    from castiron._interop.onnx.model import to_model

    x = Value(TensorType(DType.float32, (1,)))
    return to_model(Graph((x,), (), (x,)), ["x"], ["y"]).serialised()


def with_header(header: Any, model: bytes) -> bytes:
    return json.dumps(header).encode() + b"\n" + model


def header_and_model(payload: bytes) -> tuple[Any, bytes]:
    header, _, model = payload.partition(b"\n")
    return json.loads(header), model


def session_options(threads: int) -> Any:
    options = onnx_runtime().SessionOptions()
    options.log_severity_level = 4  # its exceptions say the same
    options.intra_op_num_threads = threads
    # Its idle threads would spin on the cores that the next step needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def runner(session: Any) -> Runner:
    names = [port.name for port in session.get_inputs()]
    return lambda inputs: list(session.run(None, dict(zip(names, inputs, strict=True))))
