"""Starts a server on a free loopback port, and asks it things."""

import contextlib
import http.client
import json
import mmap
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.process import Process

CHAT = "/v1/chat/completions"

_START_SECONDS = 120


def castiron(*arguments: object) -> list[object]:
    return [sys.executable, "-m", "castiron", "serve", *arguments]


@contextlib.contextmanager
def running(command: Sequence[object], **options: Any) -> Iterator[tuple[Process, int]]:
    """The process and its port, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Process([*command, "--host", "127.0.0.1", "--port", port], **options) as process:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_ready(port):
            if time.monotonic() > deadline or not resident_bytes(process):
                process.finish(1)  # it raises, with the server's output
            time.sleep(0.2)
        yield process, port


def connect(port: int) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600))


def post(connection: http.client.HTTPConnection, path: str, body: object) -> Any:
    connection.request(
        "POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    return connection.getresponse()


def resident_bytes(process: Process) -> int:
    """It is 0 once it has ended."""
    return mmap.PAGESIZE * int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])


def _is_ready(port: int) -> bool:
    with contextlib.suppress(ConnectionError), connect(port) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
