"""A server on a free loopback port, in a thread of this process, with OpenAI's own client."""

import contextlib
import http.client
import json
import threading
import time
from types import SimpleNamespace

import openai

from castiron._server.app import Server, listen
from castiron._server.guard import Access
from castiron._server.models import Served
from castiron._server.slots import Slots

JSON = {"Content-Type": "application/json"}


@contextlib.contextmanager
def serving(models, access=None, parallel=4, queue=8):
    slots = {name: Slots(parallel, queue) for name in models}
    server = Server([Served(x, models[x], slots[x]) for x in models], access or Access())
    with listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with client_of(port, (access and access.key) or "none") as client:
                yield SimpleNamespace(client=client, port=port, slots=slots, server=server)
        finally:
            wait_until(lambda: server.started)
            server.should_exit = True
            thread.join()


def client_of(port, key):
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
    )


def send(port, path, body=None, headers=JSON, method=None):
    """The connection, whose answer has not been read."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
    return connection


def ask(*request, **options):
    with contextlib.closing(send(*request, **options)) as connection:
        answer = connection.getresponse()
        return SimpleNamespace(status=answer.status, headers=answer.headers, body=answer.read())


def refusal(answer):
    """The status and the message. The body must be in OpenAI's form."""
    error = json.loads(answer.body)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return answer.status, error["message"]


def wait_until(condition):
    for _ in range(12_000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")
