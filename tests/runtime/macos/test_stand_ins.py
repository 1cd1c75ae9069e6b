"""The logic of system_macos.c, run on Linux. It shows nothing about macOS itself."""

import re

import pytest

from ..native import gcc, output_of
from ..sample import HERE, RUNTIME


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, include = tmp_path_factory.mktemp("macos"), f"-I{HERE / 'macos/include'}"
    for_macos = (RUNTIME / name for name in ("system_macos.c", "cpu.c"))
    gcc("-D__APPLE__", "-D_GNU_SOURCE", include, "-c", *for_macos, cwd=folder)
    shared = (RUNTIME / name for name in ("system_posix.c", "message.c", "pool.c"))
    gcc(include, "-c", *shared, HERE / "macos/stand_ins.c", cwd=folder)
    linked = [*folder.glob("*.o"), "-Wl,--wrap=mmap,--wrap=getpagesize"]
    gcc(HERE / "macos/driver.c", *linked, "-o", folder / "driver")
    gcc(HERE / "pool_driver.c", *linked, "-o", folder / "pool")
    return folder


def test_workers_sleep_and_wake(folder):
    assert output_of(folder / "pool") == "passed\n"


def test_models_share_the_one_region_for_code(folder):
    assert re.match("4096 models, .* free another", output_of(folder / "driver", "memory"))
    assert "cs.allow-jit" in output_of(folder / "driver", "memory", env={"NO_ENTITLEMENT": "1"})


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ([], 12),
        ([("Performance", 8), ("Efficiency", 4)], 8),
        ([(None, 8), (None, 4)], 8),
        ([("Super", 2), ("Performance", 6), ("Efficiency", 4)], 8),
    ],
)
def test_efficiency_cores_do_not_count(folder, levels, threads):
    sysctls = {"hw.physicalcpu": 12, "hw.nperflevels": len(levels) or None}
    for level, (name, cores) in enumerate(levels):
        sysctls |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.physicalcpu": cores}
    environment = {name: str(value) for name, value in sysctls.items() if value}
    assert output_of(folder / "driver", env=environment).split()[0] == str(threads)


@pytest.mark.parametrize(
    ("darwin", "has_it", "uses_it"),
    [("20.6.0", 1, 0), ("21.2.0", 1, 0), ("21.3.0", 1, 1), ("22.1.0", 1, 1), ("24.0.0", 0, 0)],
)
def test_avx512_needs_a_kernel_that_keeps_its_registers(folder, darwin, has_it, uses_it):
    environment = {"kern.osrelease": darwin, "hw.optional.avx512f": str(has_it)}
    assert output_of(folder / "driver", env=environment).split()[1] == str(uses_it)
