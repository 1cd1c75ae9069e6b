"""The runtime as C: under sanitizers, its inner parts alone, and the library that is shipped."""

import ctypes
import os
import re
from pathlib import Path

import pytest
import xxhash

from castiron._runtime import library
from castiron._support.dtypes import DType

from .fuzzing import TARGETS, fuzz
from .native import SOURCES, gcc, output_of
from .sample import HERE, RUNTIME


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_drivers_pass_under_sanitizers(sanitizers, path, large_path, tmp_path):
    flags = ("-g", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all")
    gcc(*flags, "-c", *SOURCES, cwd=tmp_path)
    objects = sorted(tmp_path.glob("*.o"))
    gcc(*flags, HERE / "api_driver.c", *objects, "-Wl,--wrap=mmap64", "-o", tmp_path / "api")
    gcc(*flags, HERE / "pool_driver.c", *objects, "-o", tmp_path / "pool")
    wrap = "-Wl,--wrap=system_start_thread"
    gcc(*flags, HERE / "reading_driver.c", *objects, wrap, "-o", tmp_path / "reading")
    assert output_of(tmp_path / "reading", large_path) == "passed\n"
    assert output_of(tmp_path / "api", path) == "passed\n"
    assert output_of(tmp_path / "pool") == "passed\n"


@pytest.mark.parametrize("target", TARGETS)
def test_a_seeded_fuzzer_gets_past_the_checks_and_finds_nothing(target, tmp_path):
    done = fuzz(target, 20_000, tmp_path)
    assert done.returncode == 0, done.stderr[-4000:]
    assert int(done.stdout.removeprefix("accepted ")) > 200


@pytest.fixture(scope="module")
def inner(tmp_path_factory):
    """The runtime with none of its functions hidden."""
    built = tmp_path_factory.mktemp("inner") / "inner.so"
    gcc("-shared", "-fPIC", *SOURCES, "-o", built)
    return ctypes.CDLL(str(built))


def test_the_hash_is_xxh64(inner):
    class Hasher(ctypes.Structure):
        _fields_ = (("words", ctypes.c_uint64 * 5),)

    inner.hash_start.restype, inner.hash_finish.restype = Hasher, ctypes.c_uint64
    for length in range(130):
        data = bytes(range(255, 255 - length, -1))
        ours = inner.hash_finish(inner.hash_start(), data, ctypes.c_uint64(length))
        assert ours == xxhash.xxh64_intdigest(data)


def test_features_agree_with_the_kernel(inner):
    inner.cpu_has.restype = ctypes.c_bool
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    names = (
        "avx avx2 fma f16c bmi1 bmi2 movbe abm avx512f avx512bw avx512cd avx512dq avx512vl "
        "avx512_vnni avx512_bf16 avx_vnni asimd asimddp i8mm bf16 unheard_of"
    )
    wanted = set(names.split())
    assert {name for name in wanted if inner.cpu_has(name.encode())} == wanted & set(
        listed[1].split()
    )


V1 = {"proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"}
V2 = {"proc/self/cgroup": "0::/pod/box\n"}
PERIOD = {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}
ONE_CORE = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": "0-1023\n"
    for cpu in os.sched_getaffinity(0)
}


def write_all(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("files", "limited_to_one"),
    [
        ({}, False),
        (ONE_CORE, True),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "max 100000\n"}, False),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "150000 100000\n"}, True),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "20000 100000\n"}, True),
        (V2 | {"sys/fs/cgroup/cpu.max": "100000 100000\n"}, True),
        (V2 | {"sys/fs/cgroup/other/cpu.max": "100000 100000\n"}, False),
        (V1 | PERIOD | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n"}, True),
        (V1 | PERIOD | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}, False),
    ],
)
def test_the_default_count_follows_cores_and_quota(inner, tmp_path, files, limited_to_one):
    write_all(tmp_path, files)
    wanted = 1 if limited_to_one else len(os.sched_getaffinity(0))
    assert inner.system_usable_cores(bytes(tmp_path)) == wanted


@pytest.mark.parametrize(
    ("group", "limit"),
    [("0::/pod/box\n", "pod/memory.max"), ("4:memory:/box\n", "memory/memory.limit_in_bytes")],
)
def test_usable_memory_follows_the_control_group(inner, tmp_path, group, limit):
    inner.system_usable_memory.restype = ctypes.c_uint64
    listed = re.findall(r"(?:Mem|Swap)Total: *(\d+)", Path("/proc/meminfo").read_text())
    memory, swap = (int(kilobytes) << 10 for kilobytes in listed)
    write_all(tmp_path, {"proc/self/cgroup": group, f"sys/fs/cgroup/{limit}": "max\n"})
    assert inner.system_usable_memory(bytes(tmp_path)) >= memory + swap
    write_all(tmp_path, {f"sys/fs/cgroup/{limit}": "4096\n"})
    assert 4096 <= inner.system_usable_memory(bytes(tmp_path)) - swap < memory


def test_the_library_is_small_and_needs_only_libc():
    assert os.path.getsize(library.PATH) < 80_000
    needed = re.findall(r"NEEDED.*\[(\w+)", output_of("readelf", "-d", library.PATH))
    assert "libc" in needed
    assert set(needed) <= {"libc", "libpthread", "libdl"}
    exported = output_of("nm", "-D", "--defined-only", library.PATH).split()[2::3]
    assert all(name.startswith("castiron_") for name in exported)


def test_python_agrees_with_the_header():
    header = (RUNTIME / "castiron.h").read_text()
    for dtype in DType:
        assert f"CASTIRON_{dtype.name.upper()} = {dtype.value}," in header
    for status in ("BAD_INPUT", "FAULT", "CANCELLED"):
        assert f"CASTIRON_{status} = {getattr(library, status)}," in header
    assert f"#define CASTIRON_MAX_THREADS {library.MAX_THREADS}\n" in header
    assert f"char text[{ctypes.sizeof(library.Message)}];" in header
