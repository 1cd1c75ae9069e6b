import socket

import pytest
import torch


@pytest.fixture(autouse=True)
def contained(tmp_path, monkeypatch):
    """Ultralytics writes to the current folder, sets torch's threads, and downloads a font."""
    hosts, threads = [], torch.get_num_threads()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda font: None)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: hosts.append(host) or [])
    yield
    torch.set_num_threads(threads)
    assert not hosts
