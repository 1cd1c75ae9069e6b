import logging
from dataclasses import dataclass, field

import pytest
import torch

from castiron._torch_compile import programs


@dataclass
class Activity:
    """What castiron has done so far."""

    modules: list = field(default_factory=list)  # that it has compiled
    runs: int = 0

    @property
    def compiles(self):
        return len(self.modules)


@pytest.fixture
def activity(monkeypatch, caplog):
    """It also fails a test in which a region could not be compiled."""
    found, compile, run_ports = Activity(), programs.compile, programs.run_ports

    def compiling(module, *args, **options):
        program = compile(module, *args, **options)
        found.modules.append(module)
        return program

    def running(*args):
        results = run_ports(*args)
        found.runs += 1
        return results

    monkeypatch.setattr(programs, "compile", compiling)
    monkeypatch.setattr(programs, "run_ports", running)
    torch.compiler.reset()
    yield found
    records = [x for x in caplog.get_records("call") if x.name == "castiron.torch_compile"]
    assert not [x.getMessage() for x in records if x.levelno >= logging.WARNING]
