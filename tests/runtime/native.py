"""Builds and runs the runtime's C."""

import functools
import subprocess
import tempfile
from pathlib import Path

from castiron._cli import main

from .sample import RUNTIME

WARNINGS = ("-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror")
SOURCES = sorted(RUNTIME.glob("*.c"))


def finished(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def output_of(*command, **options):
    result = finished(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def gcc(*arguments, **options):
    output_of("gcc", "-std=c11", "-O1", "-pthread", *WARNINGS, "-I", RUNTIME, *arguments, **options)


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="castiron-test-")


@functools.cache
def runner(sanitized=True):
    """castiron-run for this machine."""
    built = Path(_folder().name, f"runner-{sanitized}")
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if sanitized else []
    gcc("-O0", *flags, *SOURCES, *RUNTIME.glob("runner/*.c"), "-o", built)
    return built


@functools.cache
def arm_runner():
    built = Path(_folder().name, "runner-aarch64")
    assert main(["runner", "--target", "aarch64", "-o", str(built)]) == 0
    return built


def complaint_of(*arguments, **options):
    """The one line in which the runner refuses."""
    done = finished(runner(), *arguments, **options)
    assert done.returncode in (1, 2), done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("castiron-run: ")
    return line
