"""The Android library: its headers, and its Java binding on this machine's JVM."""

import os
import re
import shutil

import pytest
import torch
from backends.cpu.arm.errata import multiply_adds_after_memory
from checking import Function

import castiron
from castiron._cli import main
from castiron._support.dtypes import DType

from ..native import finished, gcc, output_of
from ..sample import HERE, MACHINE, RUNTIME
from ..test_devices import KEPT

# glibc has all else that the library imports.
BIONIC = "#include <errno.h>\nint *__errno(void);\nint *__errno(void) { return &errno; }\n"
QUICK_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")


def built(folder, *flags):
    assert main(["runner", "--system", "android", "--library", *flags, "-o", str(folder)]) == 0
    return folder


def test_the_library_for_phones_suits_androids_loader(tmp_path):
    library = built(tmp_path) / "jniLibs/arm64-v8a/libcastiron.so"
    headers = output_of("readelf", "--wide", "--file-header", "--segments", "--dynamic", library)
    assert "AArch64" in headers
    assert re.findall(r"NEEDED.*\[(.*)\]", headers) == ["libc.so", "libdl.so"]
    assert re.search(r"SONAME.*\[libcastiron.so\]", headers)
    assert not re.search(r"TEXTREL|TLS|RELR\b|VERNEED|RWE", headers)
    assert set(re.findall(r"LOAD .* (\w+)$", headers, re.M)) == {"0x4000"}
    assert multiply_adds_after_memory(library.read_bytes()) == 0
    assert not re.search(r"\b[xw]18\b", output_of("llvm-objdump", "-d", library))

    exported = set(output_of("nm", "-D", "--defined-only", library).split()[2::3])
    source = (tmp_path / "java/castiron/Native.java").read_text()
    natives = {f"Java_castiron_Native_{x}" for x in re.findall(r" native \S+ (\w+)\(", source)}
    assert {name for name in exported if not name.startswith("castiron_")} == natives
    assert "castiron_run" in exported


def test_the_binding_on_a_jvm(tmp_path, path):
    """The library is the one that Android would get, with glibc in the place of bionic."""
    folder = built(tmp_path / "app", "--target", MACHINE)
    (tmp_path / "bionic.c").write_text(BIONIC)
    for name in ("libc.so", "libdl.so"):
        gcc("-shared", "-fPIC", tmp_path / "bionic.c", "-o", folder / "lib" / name)
    page = (HERE.parents[1] / "docs/apple-and-android.md").read_text()
    (tmp_path / "Classify.java").write_text(re.search("```java\n(.*?)```", page, re.S)[1])
    sources = [
        HERE / "android/Checks.java",
        tmp_path / "Classify.java",
        *folder.glob("java/*/*.java"),
    ]
    strict = ("--release", "8", "-Xlint:all,-options", "-Werror")
    output_of("javac", *(f"-J{x}" for x in QUICK_JVM), *strict, "-d", tmp_path, *sources)

    named = shutil.copy(path, tmp_path / "modèle 😀.iron")
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder / "lib"), "LC_ALL": "C.UTF-8"}
    java = ("java", *QUICK_JVM, "-Xcheck:jni", "-cp", tmp_path)
    castiron.compile(Function(torch.relu), (torch.ones(3),), verify=False).save(tmp_path / "relu")
    printed = output_of(*java, "Checks", named, tmp_path / "relu", KEPT, env=environment)
    assert printed == "[3.0, 0.0, 2.0]\n"


def test_java_agrees_with_the_header():
    java, header = RUNTIME / "android/java/castiron", (RUNTIME / "castiron.h").read_text()
    dtypes = re.findall(r"(\w+)\((\d)\)", (java / "DType.java").read_text())
    assert dtypes == [
        (x.name.upper(), str(x.itemsize)) for x in map(DType, range(1, len(DType) + 1))
    ]
    statuses = re.search(
        r"enum Status {(.*?)}", (java / "CastironException.java").read_text(), re.S
    )
    listed = re.search(r"enum castiron_status {(.*?)}", header, re.S)
    ours = [(name, str(i)) for i, name in enumerate(["OK", *re.findall(r"\w+", statuses[1])])]
    assert ours == re.findall(r"CASTIRON_(\w+) = (\d+)", listed[1])


def test_the_runner_is_static_and_runs_with_16_kb_pages(tmp_path):
    runner = tmp_path / "castiron-run"
    assert main(["runner", "--system", "android", str(KEPT), "-o", str(runner)]) == 0
    headers = output_of("readelf", "--wide", "--segments", runner)
    assert "INTERP" not in headers
    assert all(int(x, 16) >= 16384 for x in re.findall(r"LOAD .* (\w+)$", headers, re.M))
    emulator = ("qemu-aarch64", "-cpu", "cortex-a76", "-R", "4G", "-p", "16384")
    done = finished(*emulator, runner, "--model_path", KEPT, "--self-test")
    assert done.returncode == 0 and "its aarch64 code gives PyTorch's answers" in done.stdout


@pytest.mark.parametrize("system", ["android", "macos"])
def test_a_gpu_is_refused(system, capsys):
    assert main(["runner", "--system", system, "--gpu"]) != 0
    assert f"no driver for {system}" in capsys.readouterr().err
