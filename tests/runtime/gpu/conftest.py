import pytest

from castiron._backends.cuda import emulator
from castiron._runtime.program import from_bundle

from . import sample
from .device import Device


@pytest.fixture
def driver():
    with emulator.running() as path:
        yield path


@pytest.fixture
def program(driver):
    return from_bundle(sample.bundle())


@pytest.fixture
def path(tmp_path):
    """A file for a GPU alone."""
    from_bundle(sample.bundle()).save(tmp_path / "gpu.iron")
    return tmp_path / "gpu.iron"


@pytest.fixture
def path_for_both(tmp_path):
    from_bundle(sample.bundle(with_cpu=True)).save(tmp_path / "both.iron")
    return tmp_path / "both.iron"


@pytest.fixture
def device(driver):
    with Device(driver) as opened:
        yield opened
