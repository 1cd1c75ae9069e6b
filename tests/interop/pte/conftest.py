import pytest

from castiron._interop.pte import runtime


@pytest.fixture
def in_process(monkeypatch):
    """Runs ExecuTorch's runtime here, which spares a child's import of torch."""
    monkeypatch.setattr(runtime, "_in_child", lambda function, *arguments: function(*arguments))
