"""ONNX Runtime, with any of its execution providers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from castiron._errors import CompileError, LoadError
from castiron._onnx_packages import onnx_runtime
from castiron.delegates._from_onnx import FromOnnx
from castiron.delegates._interface import Runner
from castiron.delegates._region import Region


@dataclass(frozen=True, kw_only=True)
class OnnxRuntime(FromOnnx):
    """Each of `providers` is a name, or a name and its options, as ONNX Runtime takes them."""

    name = "onnxruntime"
    packages = ("onnxruntime",)

    providers: Sequence[Any] = ("CPUExecutionProvider",)

    def check_machine(self) -> None:
        super().check_machine()
        if lacking := _lacking(self._providers()):
            raise CompileError(lacking)

    def compile(self, region: Region) -> bytes:
        from castiron._export.onnx.saturation import with_safe_pairs

        model = Region(with_safe_pairs(region._graph)).onnx(self.precision)
        return with_header(self._providers(), model)

    @staticmethod
    def load(payload: bytes, threads: int) -> Runner:
        header, model = header_and_model(payload)
        providers = list(map(tuple, header))
        if lacking := _lacking(providers):
            raise LoadError(lacking)
        # Without this, a provider that fails to start would be swapped for the CPU's.
        session = onnx_runtime().InferenceSession(
            model, session_options(threads), providers, enable_fallback=False
        )
        return runner(session)

    def _providers(self) -> list[Any]:
        try:
            pairs: list[Any] = [(x, {}) if isinstance(x, str) else x for x in self.providers]
            if pairs and not isinstance(self.providers, str):
                return [(str(name), {k: str(v) for k, v in own.items()}) for name, own in pairs]
        except (TypeError, ValueError, AttributeError):
            pass
        raise CompileError(f"providers lists names, or names with options; got {self.providers!r}.")


def _lacking(providers: Sequence[Any]) -> str | None:
    have = onnx_runtime().get_available_providers()
    missing = [name for name, _ in providers if name not in have]
    return f"This ONNX Runtime has no {missing[0]}, only {', '.join(have)}." if missing else None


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
