"""The emulator must show the mistakes that a GPU would sometimes hide, and refuse what the driver
would."""

import ctypes
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from castiron._backends.cpu import targets
from castiron._backends.cuda import emulator, toolchain
from castiron._backends.cuda.emulator import building
from gpu_check.driver import Driver, DriverError, pointers_to

SOURCE = Path(__file__).with_name("planted.c").read_text()
ROOT = Path(__file__).parents[3]
NON_BLOCKING, NO_TIMING = 1, 2
ONES = np.ones(32, np.float32)


class KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("arguments", ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))),
        ("extra", ctypes.c_void_p),
    )


@pytest.fixture(scope="module")
def ptx():
    modules = toolchain.compile_ptx([SOURCE], lambda *_: None)
    emulator.add_twins([SOURCE], modules, lambda *_: None)
    return modules[0]


@pytest.fixture
def gpu():
    with emulator.running() as path:
        driver, live = Driver(path), emulator.counts()[:5]
        with driver.context():
            yield driver
        assert emulator.counts()[:5] == live


@pytest.fixture
def module(gpu, ptx):
    with gpu.module(ptx) as loaded:
        yield loaded


@pytest.fixture
def x(gpu):
    with gpu.on_device(ONES) as address:
        gpu.call("cuCtxSynchronize")
        yield address


@pytest.fixture
def owned(gpu):
    """Makes a handle, and destroys it after the test."""
    destroyers = {
        "cuStreamCreate": "cuStreamDestroy_v2",
        "cuEventCreate": "cuEventDestroy_v2",
        "cuGraphCreate": "cuGraphDestroy",
        "cuGraphInstantiateWithFlags": "cuGraphExecDestroy",
        "cuMemAllocHost_v2": "cuMemFreeHost",
        "cuMemAlloc_v2": "cuMemFree_v2",
    }
    made = []

    def make(function, *arguments):
        made.append((destroyers[function], gpu.make(function, *arguments)))
        return made[-1][1]

    yield make
    for destroyer, handle in reversed(made):
        gpu.call(destroyer, handle)


def result_of(call, *arguments):
    with pytest.raises(DriverError) as caught:
        call(*arguments)
    return caught.value.result


def affine(gpu, module, x, scale, shift):
    function = gpu.make("cuModuleGetFunction", module, b"affine")
    return KernelNode(function, (1, 1, 1), (32, 1, 1), 0, pointers_to([x, 32, scale, shift]))


def launch(gpu, node, stream=None):
    sizes = (*node.grid, *node.block, node.shared_bytes)
    gpu.call("cuLaunchKernel", node.function, *sizes, stream, node.arguments, None)


def gemm_is_right(gpu, module, size, flaw):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, size, 160)).astype(np.float16)
    blank = np.zeros((size, size), np.float32)
    grid = {"blocks": (size // 64) ** 2, "threads": 128, "shared_bytes": 20480}
    *_, c = gpu.run(module, "gemm", a, b, blank, size, 160, flaw, **grid)
    return np.array_equal(c, a.astype(np.float32) @ b.T.astype(np.float32))


def test_a_pipelined_gemm_is_right_on_all_cores(gpu, module):
    assert gemm_is_right(gpu, module, 320, 0)


@pytest.mark.parametrize(
    "flaw",
    range(1, 6),
    ids=["no wait", "short wait", "no barrier before", "no barrier after", "no commit"],
)
def test_a_flawed_pipeline_is_wrong_even_in_one_block(gpu, module, flaw):
    assert not gemm_is_right(gpu, module, 64, flaw)


@pytest.mark.parametrize(
    ("teller", "within_warp"), [(0, False), (63, False), (0, True), (31, True)]
)
def test_a_missing_barrier_shows_whoever_writes(gpu, module, teller, within_warp):
    def heard(flaw):
        arguments = np.zeros((8, 64), np.int32), teller, within_warp, flaw
        (got,) = gpu.run(module, "broadcast", *arguments, blocks=8, threads=64, shared_bytes=4)
        return got[:, :32] if within_warp else got

    assert set(heard(False).flat) == {7}
    assert set(heard(True).flat) == {7, -1}


@pytest.mark.parametrize(
    ("how", "message"),
    list(
        enumerate(
            [
                r"illegal memory access.*kernel misbehave, block 0, thread 63 \(700\)",
                "outside the launch's shared memory",
                "outside the launch's shared memory",
                r"misaligned.*an access at <stdin>:\d+ \(716\)",
                "misaligned",
                "misaligned.*cp_async",
                "outside the launch's shared memory.*cp_async",
                "out of range.*cp_async",
                "illegal memory access",
                "misaligned.*ldmatrix",
                "outside the launch's shared memory.*ldmatrix",
                "warps of a block diverge.*the kernel's end",
                "lanes of a warp diverge.*barrier",
                "lanes of a warp diverge.*shuffle_xor",
                "lanes of a warp diverge.*shuffle_xor.*others reached shuffle_xor",
                "warps of a block diverge.*barrier.*others reached barrier",
            ]
        )
    ),
)
def test_a_kernels_fault_is_an_error_that_lasts(gpu, module, how, message):
    with emulator.running():
        with pytest.raises(DriverError, match=message):
            gpu.run(module, "misbehave", np.zeros(64, np.float32), how, threads=64, shared_bytes=64)
        with pytest.raises(DriverError, match=message):
            gpu.make("cuMemAlloc_v2", 4)
    assert gemm_is_right(gpu, module, 64, 0)


def test_an_overrun_among_many_blocks_is_caught(gpu, module):
    count = 1 << 20
    with emulator.running(), pytest.raises(DriverError, match="illegal memory access"):
        gpu.run(module, "affine", np.zeros(count, np.float32), count + 1, 1, 1, blocks=1 << 16)


def test_the_callers_signal_mask_and_float_mode_do_not_matter(gpu, module):
    tiny = np.full(32, 1e-40, np.float32)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGSEGV])
    torch.set_flush_denormal(True)
    try:
        (same,) = gpu.run(module, "affine", tiny, 32, 1, 0)
        with emulator.running(), pytest.raises(DriverError, match="illegal memory access"):
            gpu.run(module, "affine", tiny, 33, 1, 0, blocks=2)
        assert tiny[0] * np.float32(2) == 0
    finally:
        torch.set_flush_denormal(False)
        assert signal.SIGSEGV in signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert np.array_equal(same, tiny)


def test_twins_build_for_arm():
    (twin,) = building.build_twins([SOURCE], *targets.resolve("aarch64"), lambda *_: None)
    assert twin[18] == 183  # EM_AARCH64
    assert b"emulated_gemm" in twin


def test_fresh_memory_is_poison(gpu, owned):
    assert np.isnan(gpu.read(owned("cuMemAlloc_v2", ONES.nbytes), ONES)).all()


def test_work_waits_until_something_waits_for_it(gpu, module, x, owned):
    first, second = (owned("cuStreamCreate", NON_BLOCKING) for _ in range(2))
    event = owned("cuEventCreate", NO_TIMING)
    launch(gpu, affine(gpu, module, x, 2, 0), first)
    gpu.call("cuEventRecord", event, first)
    launch(gpu, affine(gpu, module, x, 5, 0), first)
    assert gpu.read(x, ONES)[0] == 1
    gpu.call("cuStreamWaitEvent", second, event, 0)
    launch(gpu, affine(gpu, module, x, 1, 1), second)
    gpu.call("cuStreamSynchronize", second)
    assert gpu.read(x, ONES)[0] == 3
    gpu.call("cuCtxSynchronize")
    assert gpu.read(x, ONES)[0] == 15


def test_a_blocking_stream_takes_turns_with_the_default_one(gpu, module, x, owned):
    launch(gpu, affine(gpu, module, x, 2, 0))
    launch(gpu, affine(gpu, module, x, 1, 1), owned("cuStreamCreate", 0))
    assert gpu.read(x, ONES)[0] == 3


def test_only_pinned_memory_is_read_late(gpu, x, owned):
    pinned = np.frombuffer((ctypes.c_float * 32).from_address(owned("cuMemAllocHost_v2", 128)), "f")
    for source, seen in (pinned, 3), (ONES.copy(), 2):
        source[:] = 2
        gpu.call("cuMemcpyHtoDAsync_v2", x, source.ctypes.data, 128, None)
        source[:] = 3
        assert gpu.read(x, ONES)[0] == seen


def test_events_give_times_only_once_they_are_reached(gpu, owned):
    start, end, untimed = (owned("cuEventCreate", flags) for flags in (0, 0, NO_TIMING))
    assert result_of(gpu.make, "cuEventElapsedTime", start, end) == 400
    for event in start, untimed, end:
        gpu.call("cuEventRecord", event, None)
    assert result_of(gpu.make, "cuEventElapsedTime", start, end) == 600
    gpu.call("cuEventSynchronize", end)
    assert np.uint32(gpu.make("cuEventElapsedTime", start, end)).view(np.float32) >= 0
    assert result_of(gpu.make, "cuEventElapsedTime", start, untimed) == 400


def add_node(gpu, graph, kernel, *after):
    earlier = (ctypes.c_uint64 * len(after))(*after)
    return gpu.make("cuGraphAddKernelNode", graph, earlier, len(after), ctypes.byref(kernel))


@pytest.mark.parametrize("missing", [None, 1, 2, 3])
def test_a_missing_dependency_shows_at_the_first_launch(gpu, module, x, owned, missing):
    graph, nodes = owned("cuGraphCreate", 0), []
    for digit in range(4):
        after = [] if digit == missing else nodes[-1:]
        nodes.append(add_node(gpu, graph, affine(gpu, module, x, 10, digit), *after))
    gpu.call("cuGraphLaunch", owned("cuGraphInstantiateWithFlags", graph, 0), None)
    assert (gpu.read(x, ONES)[0] == 10123) == (missing is None)


def test_a_graph_keeps_its_own_arguments(gpu, module, x, owned):
    before = emulator.counts()
    graph, kernel = owned("cuGraphCreate", 0), affine(gpu, module, x, 10, 2)
    node = add_node(gpu, graph, kernel)
    kernel.arguments[3][0] = 3
    executable = owned("cuGraphInstantiateWithFlags", graph, 0)
    gpu.call("cuGraphLaunch", executable, owned("cuStreamCreate", NON_BLOCKING))
    gpu.call("cuGraphExecKernelNodeSetParams", executable, node, ctypes.byref(kernel))
    kernel.arguments[3][0] = 4
    gpu.call("cuGraphLaunch", executable, None)
    assert gpu.read(x, ONES)[0] == 123
    added = emulator.Counts(*np.subtract(emulator.counts(), before))
    assert (added.graph_launches, added.node_updates, added.bytes_to_host) == (2, 1, 128)


def test_a_graph_refuses_nodes_that_are_not_its_own(gpu, module, x, owned):
    graph, other = gpu.make("cuGraphCreate", 0), owned("cuGraphCreate", 0)
    kernel = affine(gpu, module, x, 1, 0)
    node = add_node(gpu, graph, kernel)
    assert result_of(add_node, gpu, graph, kernel, node, node) == 1
    assert result_of(add_node, gpu, other, kernel, node) == 1
    executable = owned("cuGraphInstantiateWithFlags", graph, 0)
    gpu.call("cuGraphDestroy", graph)
    update = "cuGraphExecKernelNodeSetParams", executable, node, ctypes.byref(kernel)
    assert result_of(gpu.call, *update) == 1


def test_much_shared_memory_must_be_asked_for(gpu, module, x):
    kernel = affine(gpu, module, x, 2, 0)
    kernel.shared_bytes = (48 << 10) + 1
    assert result_of(launch, gpu, kernel) == 1
    assert result_of(gpu.call, "cuFuncSetAttribute", kernel.function, 8, (99 << 10) + 1) == 1
    gpu.call("cuFuncSetAttribute", kernel.function, 8, kernel.shared_bytes)
    launch(gpu, kernel)
    assert gpu.read(x, ONES)[0] == 2


def test_the_driver_checks_what_it_is_given(gpu, module, x):
    assert result_of(gpu.make, "cuModuleLoadDataEx", b".version 7.0", 0, None, None) == 218
    assert result_of(gpu.make, "cuModuleGetFunction", module, b"absent") == 500
    assert result_of(gpu.call, "cuMemsetD8Async", x + 1, 0, ONES.nbytes, None) == 1
    assert result_of(gpu.call, "cuMemFree_v2", x + 16) == 1
    assert result_of(gpu.make, "cuPointerGetAttribute", 9, ONES.ctypes.data) == 1
    assert gpu.make("cuPointerGetAttribute", 9, x + 5) == 0
    stream = gpu.make("cuStreamCreate", 0)
    gpu.call("cuStreamDestroy_v2", stream)
    assert result_of(gpu.call, "cuStreamSynchronize", stream) == 400
    context = gpu.make("cuCtxPopCurrent_v2")
    assert result_of(gpu.make, "cuMemAlloc_v2", 4) == 201
    gpu.call("cuCtxPushCurrent_v2", context)


def test_it_can_be_a_lesser_machine(gpu, ptx, owned):
    with emulator.running(emulator.Gpu(devices=0)):
        assert result_of(gpu.call, "cuInit", 0) == 100
    with emulator.running(emulator.Gpu(capability=75)), emulator.running():
        assert [gpu.make("cuDeviceGetAttribute", which, 0) for which in (75, 76)] == [7, 5]
        assert result_of(gpu.make, "cuModuleLoadDataEx", ptx, 0, None, None) == 218
    with emulator.running(emulator.Gpu(memory_bytes=emulator.counts().allocated_bytes + 100)):
        owned("cuMemAlloc_v2", 60)
        assert result_of(gpu.make, "cuMemAlloc_v2", 60) == 2


def test_nothing_else_takes_it_for_the_real_driver(gpu):
    assert not hasattr(ctypes.CDLL(None), "cuInit")
    try:
        found = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        found = None
    assert not hasattr(found, "emulator_reset")


def in_child(code, variables, given=b""):
    command = [sys.executable, "-c", code]
    variables = {**os.environ, **variables}
    return subprocess.run(command, input=given, env=variables, cwd=ROOT, capture_output=True)


CHILD = """
import ctypes, resource, sys, numpy
from gpu_check.driver import Driver
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
gpu = Driver("libcuda.so.1")
with gpu.context(), gpu.module(sys.stdin.buffer.read()) as module:
    (x,) = gpu.run(module, "affine", numpy.ones(4, "f"), 4, 2, 3)
    print(x[0], gpu.make("cuDeviceGetAttribute", 75, 0), flush=True)
    ctypes.string_at(gpu.make("cuMemAlloc_v2", 4), 4)
"""


def test_a_child_finds_it_as_libcuda_and_cannot_touch_device_memory(ptx):
    done = in_child(CHILD, emulator.environment(emulator.Gpu(capability=90)), ptx)
    assert done.stdout == b"5.0 9\n", done.stderr
    has_keys = platform.machine() == "x86_64" and "ospke" in Path("/proc/cpuinfo").read_text()
    assert done.returncode == (-signal.SIGSEGV if has_keys else 0)


def test_it_leaves_no_files_behind(tmp_path):
    code = """
import os, tempfile
from castiron._backends.cuda import emulator
with emulator.running():
    print(emulator.is_running(), len(os.listdir(tempfile.gettempdir())))
print(emulator.is_running())
"""
    done = in_child(code, {"TMPDIR": str(tmp_path)})
    assert done.stdout == b"True 1\nFalse\n", done.stderr
    assert not any(tmp_path.iterdir())
