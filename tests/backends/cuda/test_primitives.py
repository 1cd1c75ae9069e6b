"""The checks of each primitive that run on a real GPU, run here in the emulator."""

import pytest

from backends.cuda.ptxas import assemble
from gpu_check import primitives


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("primitives")
    primitives.prepare(folder)
    return folder


def test_each_twin_does_what_the_manual_says(prepared):
    assert primitives.check_emulated(prepared) == dict.fromkeys(primitives.CHECKS)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_each_primitive_assembles(prepared, arch):
    kernels = assemble((prepared / primitives.PTX).read_bytes(), arch)
    assert len(kernels) == primitives.SOURCE.read_text().count("EMULATOR_ENTRY")
    assert not any(usage.spill_bytes for usage in kernels.values())
