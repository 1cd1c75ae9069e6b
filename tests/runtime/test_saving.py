"""Saving and pickling a program."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import castiron
from castiron._runtime.program import describe, from_bundle

from . import sample


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_program_does_not_depend_on_its_file(path):
    original = path.read_bytes()
    program = castiron.load(path)
    path.write_bytes(b"overwritten in place")
    np.testing.assert_array_equal(program(sample.X), sample.AFFINE_OF_X)
    program.method("accumulate")(np.ones(4, np.float32))
    program.save(path)
    assert path.read_bytes() == original


def test_a_mapped_program_outlives_the_replacement_of_its_file(path):
    read, mapped = castiron.load(path), castiron.load(path, mmap=True)
    assert Path("/proc/self/maps").read_text().count(str(path)) == 1
    from_bundle(sample.copying([sample.port("x", "int8", 1)])).save(path)
    for program in (read, mapped, mapped.clone(), pickle.loads(pickle.dumps(mapped))):
        np.testing.assert_array_equal(program(sample.X), sample.AFFINE_OF_X)

    path.write_bytes(path.read_bytes()[:-1] + b"x")
    with pytest.raises(castiron.LoadError, match="fails its checksum"):
        castiron.load(path, mmap=True)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path):
    target = path.with_name("old.iron")
    target.write_bytes(b"old")
    code = """
import resource, sys, castiron
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    castiron.load(sys.argv[1]).save(sys.argv[2])
except OSError as error:
    print(error)
"""
    assert f"File too large: '{target}'" in run_python(code, path, target)
    assert target.read_bytes() == b"old"
    assert set(path.parent.iterdir()) == {path, target}


def test_saving_keeps_a_link_a_mode_and_a_pipe(program, path):
    target, link, pipe = map(path.with_name, ("target", "link", "pipe"))
    target.touch(mode=0o600)
    link.symlink_to(target)
    program.save(link)
    assert link.is_symlink()
    assert (target.stat().st_mode & 0o777, target.read_bytes()) == (0o600, path.read_bytes())

    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as executor:
        received = executor.submit(pipe.read_bytes)
        program.save(pipe)
        assert received.result() == path.read_bytes()


def test_a_path_that_cannot_be_saved_to_is_named(program, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/model\.iron"):
        program.save(tmp_path / "missing" / "model.iron")
    with pytest.raises(IsADirectoryError):
        program.save(tmp_path)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_keeps_the_method_and_threads_but_not_the_state(path, protocol):
    accumulate = castiron.load(path, threads=3).method("accumulate")
    accumulate(np.ones(4, np.float32))
    path.unlink()
    for again in (pickle.loads(pickle.dumps(accumulate, protocol)), copy.deepcopy(accumulate)):
        assert describe(again).threads == 3
        np.testing.assert_array_equal(again(np.zeros(4, np.float32)), sample.INITIAL_STATE)


def test_a_pickle_passes_through_a_machine_that_cannot_run_it():
    again = pickle.loads(pickle.dumps(from_bundle(sample.bundle(architecture="wasm32"))))
    with pytest.raises(castiron.LoadError, match="is for wasm32"):
        again(sample.X)


def test_running_a_file_imports_only_what_it_needs(path):
    """Each of a few others, such as pathlib, takes as long to import as a small model to load."""
    code = """
import sys, numpy
import atexit, ctypes, importlib.util, inspect, json, numbers, pickle, platform, threading, weakref
before = set(sys.modules)
import castiron
castiron.load(sys.argv[1])(numpy.ones((8, 16), "float32"))
print(*set(sys.modules) - before)
"""
    imported = set(run_python(code, path).split())
    assert {name.partition(".")[0] for name in imported} == {"castiron"}
    assert "castiron._format.bundle" not in imported


def test_running_a_file_imports_no_torch_and_stays_small(path):
    code = """
import re, sys, numpy, castiron
def resident():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
programs = [castiron.load(sys.argv[1], threads=1)]
before = resident()
for _ in range(20):
    programs.append(castiron.load(sys.argv[1], threads=1))
    programs[-1](numpy.ones((8, 16), "float32"))
print((resident() - before) // 20, {"torch", "ziglang"} & set(sys.modules))
"""
    kilobytes_each, imported = run_python(code, path).split(maxsplit=1)
    assert int(kilobytes_each) < 500  # one huge page would be 2048
    assert imported == "set()\n"
