"""Long runs, interruptions, full disks and shared caches."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time

import torch
from checking import Function

from castiron._backends.cpu import targets
from castiron._backends.cpu.toolchain.clang import build_image

from .native import output_of

SOURCES = {str(n): f"int step_{n}(int x) {{ return x * {n}; }}" for n in range(8)}
SOURCES["entry"] = '__attribute__((section(".text.entry"))) int entry(void) { return 7; }'
BUILD = f"""
import sys
from castiron._backends.cpu import targets
from castiron._backends.cpu.toolchain import clang
def build():
    return clang.build_image({SOURCES!r}, targets.native(), lambda *_: None).hex()
"""


def image():
    return build_image(SOURCES, targets.native(), lambda *_: None).hex()


def test_memory_is_flat_over_100_000_calls(path):
    code = """
import contextlib, re, sys, numpy, castiron
def resident():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
program = castiron.load(sys.argv[1], threads=2)
gather, positives = program.method("gather"), program.method("positives")
x, flags = numpy.ones((8, 16), "float32"), numpy.array([0, 1], "int32")
def call(rounds):
    for _ in range(rounds):
        program(x), program(x[::-1]), positives(flags)
        with contextlib.suppress(castiron.RunError):
            gather(numpy.array([9]), x[0, :1])
call(500)
before = resident()
call(25_000)
print(resident() - before)
"""
    kilobytes = int(output_of(sys.executable, "-c", code, path))
    assert kilobytes < 200  # the smallest leak, in one kind of call, would be 400


def test_two_compiles_share_a_cache(tmp_path):
    command = [sys.executable, "-c", BUILD + "input(); print(build(), build())"]
    shared = os.environ | {"CASTIRON_CACHE": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    both = [subprocess.Popen(command, env=shared, **pipes) for _ in range(2)]
    for each in both:
        print(file=each.stdin, flush=True)
    assert [each.communicate()[0].split() for each in both] == [[image()] * 2] * 2
    assert len(list(tmp_path.iterdir())) == len(SOURCES) + 1


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path):
    code = """
import resource, castiron
resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
try:
    build()
except castiron.CompileError as error:
    print(error)
"""
    full = os.environ | {"CASTIRON_CACHE": str(tmp_path), "TMPDIR": str(tmp_path)}
    printed = output_of(sys.executable, "-c", BUILD + code, env=full)
    assert "Cannot write temporary files: File too large. Make room, or set TMPDIR" in printed
    assert not list(tmp_path.iterdir())


def test_ctrl_c_during_a_compile_keeps_the_old_file_and_leaves_nothing(tmp_path):
    model = torch.export.export(Function(torch.relu), (torch.ones(3),))
    torch.export.save(model, tmp_path / "model.pt2")
    (tmp_path / "model.iron").write_bytes(b"old")
    (tmp_path / "tmp").mkdir()
    before, started = set(tmp_path.iterdir()), tmp_path / "started"
    # A compiler that starts just after the signal is waited for, so this one must be able to end.
    wait = "touch started; until [ -e tmp/interrupted ]; do sleep 0.05; done"
    slow = f'case "$*" in *--version) ;; *) {wait};; esac'
    environment = {"CC": shlex.join(["sh", "-c", slow, "cc"]), "TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen(
        [sys.executable, "-m", "castiron", "compile", "model.pt2", "-o", "model.iron"],
        cwd=tmp_path,
        env=os.environ | environment,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not started.exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        (tmp_path / "tmp" / "interrupted").touch()
        try:
            assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 130)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert set(tmp_path.iterdir()) == before | {started}
    assert not list((tmp_path / "tmp").glob("castiron*"))
    assert (tmp_path / "model.iron").read_bytes() == b"old"
