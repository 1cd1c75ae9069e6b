"""The C that drives a GPU: against NVIDIA's header, and under sanitizers."""

import importlib.util
import os
from pathlib import Path

from castiron._backends.cuda import emulator

from ..native import SOURCES, gcc, output_of
from ..sample import RUNTIME
from .sample import HERE


def test_our_declarations_are_the_drivers():
    [triton] = importlib.util.find_spec("triton").submodule_search_locations
    include = Path(triton, "backends", "nvidia", "include")
    flags = ("-std=c++17", "-fsyntax-only", "-Wno-deprecated-declarations", "-isystem", include)
    assert output_of("clang", *flags, "-I", RUNTIME, HERE / "declarations.cc") == ""


def test_every_failure_is_reported_and_leaks_nothing(driver, path, tmp_path):
    flags = ("-O0", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    wraps = "-Wl,--wrap=system_find_symbol,--wrap=calloc,--wrap=realloc"
    gcc(*flags, HERE / "failing_driver.c", *SOURCES, wraps, "-o", tmp_path / "failing")
    turns = output_of(tmp_path / "failing", path, driver, env=os.environ | emulator.environment())
    assert int(turns) > 150
