"""NVIDIA's assembler, which comes with Triton. It does to PTX what the driver would."""

import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    registers: int
    spill_bytes: int  # stored and loaded
    stack_bytes: int  # with those of the functions that it calls


def assemble(ptx, arch="sm_80"):
    """Each kernel's `Usage`, by its name. A warning is an error."""
    triton = Path(importlib.util.find_spec("triton").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.ptx").write_bytes(ptx)
        ptxas = triton / "backends/nvidia/bin/ptxas"
        command = [ptxas, f"-arch={arch}", "--verbose", "--warning-as-error", "module.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reports = done.stderr.split("Compiling entry function '")[1:]
    return {report.partition("'")[0]: _usage(report) for report in reports}


def _usage(report):
    def numbers(pattern):
        return [int(number) for number in re.findall(pattern, report)]

    return Usage(
        numbers(r"Used (\d+) registers")[0],
        sum(numbers(r"(\d+) bytes spill")),
        max(numbers(r"(\d+) bytes (?:stack frame|cumulative stack)")),
    )
