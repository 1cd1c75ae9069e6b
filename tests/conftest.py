import gc
import logging
import os

# Tests run side by side, and PyTorch's idle threads would spin on each other's cores.
os.environ["OMP_NUM_THREADS"] = "1"
# Ultralytics reads these when it is imported.
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")

import pytest
import torch

from castiron._driver import backends, pipeline
from castiron._passes import optimise

optimise.CHECKS_GRAPHS = True
# A second build of every model would nearly double the time, and only on some machines.
_WITH_NATIVE, backends.WITH_NATIVE = backends.WITH_NATIVE, ()
# A fault in a special instruction must fail its test, where a user's compile would do without it.
pipeline.with_fallback = lambda attempt, chosen, notes: attempt(chosen)

# pytest gives a handler to each logger that does not propagate. With one on this logger, PyTorch
# records every tensor, symbol and stack of an export.
_TRACE = logging.getLogger("torch.__trace")
_TRACE.handlers.clear()
_TRACE.propagate = True


def pytest_collection_finish():
    """Each full collection would walk the million objects that the imports made."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def every_native_build(monkeypatch):
    """As a user's compile has them, and so a compile in another process."""
    monkeypatch.setattr(backends, "WITH_NATIVE", _WITH_NATIVE)
