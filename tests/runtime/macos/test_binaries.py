"""What can be read from the files for macOS and iOS. Nothing here runs them."""

import hashlib
import re
import struct
import zipfile

import pytest
import torch
from hatchling.builders.wheel import WheelBuilder
from torch import nn

import castiron
from castiron._backends.cpu.toolchain.clang import OUR_CLANG
from castiron._cli import main

from ..native import output_of
from ..sample import HERE

JIT_FUNCTIONS = {"_pthread_jit_write_protect_np", "_sys_icache_invalidate"}


def symbols(path, *flags):
    return set(output_of("llvm-nm", "--just-symbol-name", *flags, path).split())


def assert_is_signed(data, headers):
    """The kernel kills an Arm process at the first page that differs from its hash."""
    start = int(re.search(r"LC_CODE_SIGNATURE.*?dataoff (\d+)", headers, re.S)[1])
    magic, _, _, _, offset = struct.unpack_from(">5I", data, start)
    directory = data[start + offset :]
    kind, _, _, flags, hashes, _, _, pages, limit, size, algorithm, _, bits = struct.unpack_from(
        ">9I4B", directory
    )
    assert (magic, kind, algorithm, limit) == (0xFADE0CC0, 0xFADE0C02, 2, start)  # SHA-256
    assert flags & 2  # ad hoc
    signed = [data[at : min(at + (1 << bits), limit)] for at in range(0, limit, 1 << bits)]
    wanted = b"".join(hashlib.sha256(page).digest() for page in signed)
    assert directory[hashes : hashes + pages * size] == wanted


def assert_suits_macos(path, cpu):
    headers = output_of("llvm-objdump", "--macho", "--private-headers", path)
    assert re.search(rf"MH_MAGIC_64 +{cpu.upper()} +ALL", headers)
    assert re.search(r"platform macos\n.*\n +minos 11\.0\n", headers)
    assert re.findall(r"LC_LOAD_DYLIB\n.*\n +name (\S+)", headers) == ["/usr/lib/libSystem.B.dylib"]
    assert "initprot rwx" not in headers
    imports = symbols(path, "--undefined-only")
    assert imports >= JIT_FUNCTIONS
    # Private, newer than macOS 11, or not for MAP_JIT.
    assert not re.search("ulock|os_sync|syscall|mprotect", " ".join(imports))
    if cpu == "arm64":
        places = re.findall(r"(?:vmaddr|fileoff) (\w+)", headers)
        assert places and all(int(place, 0) % 16384 == 0 for place in places)
        assert_is_signed(path.read_bytes(), headers)
    return headers


@pytest.mark.parametrize(
    ("architecture", "cpu"),
    [("aarch64", "arm64"), pytest.param("x86_64", "x86_64", marks=pytest.mark.slow)],
)
def test_the_wheel(architecture, cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("CASTIRON_WHEEL_SYSTEM", "macos")
    monkeypatch.setenv("CASTIRON_WHEEL_ARCH", architecture)
    (wheel,) = WheelBuilder(str(HERE.parents[1])).build(directory=tmp_path, versions=["standard"])
    assert wheel.endswith(f"-py3-none-macosx_11_0_{cpu}.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        archive.extractall(tmp_path, [name for name in names if name.endswith((".dylib", ".a"))])
    assert not [name for name in names if name.endswith(".so")]
    assert "castiron/_runtime/android/java/castiron/Program.java" in names

    library = tmp_path / "castiron/_runtime/libcastiron.dylib"
    assert "name @rpath/libcastiron.dylib" in assert_suits_macos(library, cpu)
    exported = symbols(library, "--extern-only", "--defined-only")
    assert {"_castiron_run", "_castiron_python_run"} <= exported
    (runner,) = tmp_path.glob("*/data/lib/libcastiron_runner.a")
    assert "_castiron_runner_main in " in output_of("llvm-nm", "--print-armap", runner)
    assert {x for x in symbols(runner, "--undefined-only") if "_castiron_" in x} <= exported


@pytest.mark.parametrize(
    ("flags", "cpu"),
    [pytest.param([], "arm64", marks=pytest.mark.slow), (["--target", "x86_64"], "x86_64")],
)
def test_the_runner(flags, cpu, tmp_path):
    assert main(["runner", "--system", "macos", *flags, "-o", str(tmp_path / "run")]) == 0
    assert "EXECUTE" in assert_suits_macos(tmp_path / "run", cpu)


def test_an_export_to_c_compiles_for_ios(tmp_path):
    class Angles(nn.Linear):
        def forward(self, x):
            return super().forward(x).atan()

    path, x = tmp_path / "net", torch.randn(2, 4)
    castiron.export(Angles(4, 4).eval(), (x,), to="c", path=path, target="aarch64", verify=False)
    flags = ["--target=arm64-apple-ios15", "-ffreestanding", "-O2", "-Wall", "-Wextra", "-Werror"]
    output_of(*OUR_CLANG, *flags, "-c", *path.glob("src/*.c"), cwd=tmp_path)
    objects = list(tmp_path.glob("*.o"))
    for each in objects:
        assert "platform ios" in output_of("llvm-objdump", "--macho", "--private-headers", each)
    defined, needed = (
        set().union(*(symbols(each, flag) for each in objects))
        for flag in ("--defined-only", "--undefined-only")
    )
    assert "_net_forward" in defined
    assert {x for x in needed - defined if not re.search("mem|bzero|stack_chk", x)} == {"_atan"}
