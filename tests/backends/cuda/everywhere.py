"""As a plugin, `pytest -p backends.cuda.everywhere`, makes any test compile for cuda, unless it
names a target. The emulator stands in where there is no GPU."""

import contextlib

import pytest

from castiron._backends.cuda import emulator
from castiron._driver import backends
from castiron._runtime import gpu


@pytest.fixture(autouse=True)
def for_cuda(monkeypatch):
    resolve = backends.resolve_targets
    monkeypatch.setattr(
        backends, "resolve_targets", lambda names: resolve("cuda" if names == "native" else names)
    )
    with emulator.running() if gpu.why_unusable() else contextlib.nullcontext():
        yield
