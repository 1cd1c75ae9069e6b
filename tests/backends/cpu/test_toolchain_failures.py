"""When the C compiler fails, the message gives the true cause."""

import subprocess

import pytest

import castiron
from castiron._backends.cpu import targets
from castiron._backends.cpu.toolchain import clang, commands
from castiron._cli import main

ENTRY = '__attribute__((section(".text.entry"))) int entry(void) { return 7; }'


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("CASTIRON_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)


def build(source=ENTRY):
    return clang.build_image({"entry.c": source}, targets.native(), lambda *_: None)


def complaint(job, *args):
    with pytest.raises(castiron.CompileError) as caught:
        job(*args)
    return str(caught.value)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("kill -KILL $$", "memory runs out"),
        ("kill -TERM $$", "Something stopped the C compiler: Terminated"),
        ("ulimit -c 0; kill -XCPU $$", "limit on CPU time"),
        ("ulimit -c 0; kill -SEGV $$", "crashed: Segmentation fault"),
        ("echo 'LLVM ERROR: out of memory' >&2; exit 1", "ran out of memory"),
        ("echo 'error: NoSpaceLeft' >&2; exit 1", "disk is full"),
        ("echo 'a.o: Disk quota exceeded' >&2; exit 1", "disk is full"),
        ("echo 'error: ReadOnlyFileSystem' >&2; exit 1", "may not use a file or folder"),
        ("echo 'Resource temporarily unavailable' >&2; exit 1", "ulimit -u"),
        ("echo \"'stdint.h' file not found\" >&2; exit 1", "--no-deps ziglang==0."),
    ],
)
def test_the_machines_trouble_is_not_called_ours(script, cause, tmp_path, monkeypatch):
    stand_in = tmp_path / "zig"
    stand_in.write_text(f"#!/bin/sh\n{script}\n")
    stand_in.chmod(0o700)
    monkeypatch.setattr(commands, "ZIG", stand_in)
    message = complaint(commands.run, [str(stand_in)])
    assert cause in message
    assert "fault in castiron" not in message


def test_a_compiler_that_cannot_start_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "ZIG", tmp_path / "zig")
    assert "pip install --force-reinstall" in complaint(commands.run, [str(commands.ZIG)])
    commands.ZIG.touch()
    assert "Make it executable" in complaint(commands.run, [str(commands.ZIG)])


def test_wrong_c_is_our_fault():
    assert "fault in castiron" in complaint(build, "int entry(void) { return missing; }")


def test_a_crash_that_clang_catches_is_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # it leaves a report there
    assert "The C compiler crashed" in complaint(build, "#pragma clang __debug crash")


@pytest.mark.parametrize("compiler", ["gcc", "/nowhere/clang", "'clang"])
def test_another_compiler_is_named(compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    assert "CC is" in complaint(build)


def test_cc_is_not_blamed_for_the_linker(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    assert "CC is" not in complaint(commands.run, [str(commands.ZIG), "ld.lld", "--unheard-of"])


def test_headers_for_another_compiler_are_left_out(tmp_path, monkeypatch):
    (tmp_path / "stdint.h").write_text("#error the machine's own")
    monkeypatch.setenv("CPATH", str(tmp_path))
    assert build(f"#include <stdint.h>\n{ENTRY}")


def test_building_the_runner_gives_the_cause_too(tmp_path, monkeypatch, capsys):
    killed = subprocess.CompletedProcess([], -9, b"", b"")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: killed)
    assert main(["runner", "-o", str(tmp_path / "runner")]) == 1
    assert "memory runs out" in capsys.readouterr().err
