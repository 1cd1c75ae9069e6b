"""What each of ExecuTorch's backends needs: its quantiser, and its way of lowering."""

import importlib.util
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import fx
from torch.export import ExportedProgram

from castiron._reference.torch_private import listing_operators_once
from castiron._support.errors import CompileError

Programs = Mapping[str, ExportedProgram]


@dataclass(frozen=True)
class Backend:
    """The portable kernels, which also run whatever another backend leaves."""

    target: str
    quantize: str | None

    name = "portable"
    schemes: ClassVar[tuple[str | None, ...]] = (None,)
    chip: ClassVar[str | None] = None  # an example, if it compiles for a chip that is not here

    def __post_init__(self) -> None:
        if self.quantize not in self.schemes:
            choices = " or ".join(f"quantize={x!r}" for x in self.schemes)
            raise CompileError(f"The {self.name} backend takes {choices}.")
        if self.chip and self.target == "native":
            raise CompileError(f"The {self.name} backend needs the chip as target, as {self.chip}.")
        if not self.chip and self.target != "native":
            raise CompileError(f"A .pte for {self.name} runs on any CPU, so it takes no target.")

    def quantiser(self, may_quantise: Callable[[fx.Node], bool]) -> Any:
        raise NotImplementedError

    def lower(self, programs: Programs, etrecord: bool) -> Any:
        return _lower(programs, etrecord)


class Xnnpack(Backend):
    name, schemes = "xnnpack", (None, "int8", "int8-dynamic")

    def quantiser(self, may_quantise: Callable[[fx.Node], bool]) -> Any:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

        is_dynamic = self.quantize == "int8-dynamic"
        config = xnnpack.get_symmetric_quantization_config(True, is_dynamic=is_dynamic)
        quantiser = xnnpack.XNNPACKQuantizer().set_global(config)
        quantiser.set_filter_function(may_quantise)
        return quantiser

    def lower(self, programs: Programs, etrecord: bool) -> Any:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.backends.xnnpack.utils.configs import get_transform_passes

        passes = get_transform_passes()
        return _lower(
            programs, etrecord, partitioner=[XnnpackPartitioner()], transform_passes=passes
        )


class Qnn(Backend):
    name, schemes, chip = "qnn", (None, "int8", "16a4w"), "SM8650"

    def __post_init__(self) -> None:
        super().__post_init__()
        # This comes before any import of the backend, which downloads the SDK if that is unset.
        root = os.environ.get("QNN_SDK_ROOT")
        if not root or not any(Path(root).glob("lib/*/libQnnHtp.so")):
            found = f"{root} has no lib/*/libQnnHtp.so" if root else "QNN_SDK_ROOT is not set"
            raise CompileError(
                f"The qnn backend needs Qualcomm's AI Engine Direct SDK, and {found}. Install the "
                "SDK from Qualcomm, and set QNN_SDK_ROOT to its folder."
            )

    def quantiser(self, may_quantise: Callable[[fx.Node], bool]) -> Any:
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

        quantiser = QnnQuantizer(soc_model=self._chipset())
        kind = QuantDtype.use_8a8w if self.quantize == "int8" else QuantDtype.use_16a4w
        quantiser.set_default_quant_config(
            kind, is_conv_per_channel=True, is_linear_per_channel=True
        )
        return quantiser

    def lower(self, programs: Programs, etrecord: bool) -> Any:
        from executorch.backends.qualcomm.utils import utils

        options = utils.generate_htp_compiler_spec(use_fp16=self.quantize is None)
        spec = utils.generate_qnn_executorch_compiler_spec(self._chipset(), options)
        return utils.to_edge_transform_and_lower_to_qnn(
            {name: program.module() for name, program in programs.items()},
            {name: program.example_inputs[0] for name, program in programs.items()},
            dict.fromkeys(programs, spec),
            generate_etrecord=etrecord,
        )

    def _chipset(self) -> Any:
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

        if self.target not in (chips := QcomChipset.__members__):
            raise CompileError(
                f"There is no chip {self.target!r}. Choose from: {', '.join(chips)}."
            )
        return chips[self.target]


class Nxp(Backend):
    name, schemes, chip = "nxp", ("int8",), "imxrt700"

    def __post_init__(self) -> None:
        super().__post_init__()
        if importlib.util.find_spec("eiq_neutron_sdk") is None:
            raise CompileError(
                "The nxp backend needs NXP's eIQ Neutron SDK, the Python package eiq_neutron_sdk. "
                "Install it from NXP, as ExecuTorch's examples/nxp/setup.sh does."
            )

    def quantiser(self, may_quantise: Callable[[fx.Node], bool]) -> Any:
        from executorch.backends.nxp.quantizer.neutron_quantizer import NeutronQuantizer

        return NeutronQuantizer(self._spec())

    def lower(self, programs: Programs, etrecord: bool) -> Any:
        from executorch.backends.nxp.edge_passes import neutron_edge_pass_manager as passes
        from executorch.backends.nxp.neutron_partitioner import NeutronPartitioner
        from executorch.backends.nxp.nxp_backend import generate_neutron_compile_spec

        spec = generate_neutron_compile_spec(self.target)
        partitioners = {
            name: [NeutronPartitioner(spec, self._spec(), None, program.state_dict)]
            for name, program in programs.items()
        }
        manager = passes.NeutronEdgePassManager()
        return _lower(programs, etrecord, partitioner=partitioners, transform_passes=manager)

    def _spec(self) -> Any:
        from executorch.backends.nxp.backend.neutron_target_spec import NeutronTargetSpec

        return NeutronTargetSpec(self.target)


BY_NAME = {kind.name: kind for kind in (Xnnpack, Backend, Qnn, Nxp)}


def _lower(programs: Programs, etrecord: bool, **options: Any) -> Any:
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    config = EdgeCompileConfig(_check_ir_validity=False)
    with listing_operators_once():
        return to_edge_transform_and_lower(
            dict(programs), compile_config=config, generate_etrecord=etrecord, **options
        )
