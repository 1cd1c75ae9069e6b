import json

import openai
import pytest

from castiron._server import exchange
from castiron._server.guard import Access
from server.serving import JSON, ask, client_of, refusal, send, serving

KEY, PAGE = "open-sesame", "http://page.test:3000"
CHAT = "/v1/chat/completions"
HELLO = {"model": "absent", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def port():
    with serving({}) as server:
        yield server.port


@pytest.fixture(scope="module")
def guarded():
    with serving({}, Access(KEY, [PAGE], ["box.test"])) as server:
        yield server


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": PAGE},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": PAGE, "Content-Type": "text/plain"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "page.test", "Origin": "http://page.test", "Sec-Fetch-Site": "same-origin"},
        {"Host": "localhost.page.test"},
        {"Host": "127.0.0.1.page.test:80"},
        {"Host": "page.test:localhost"},
    ],
)
def test_pages_of_other_origins_are_refused(port, headers):
    for method, path in [("GET", "/v1/models"), ("POST", CHAT), ("OPTIONS", CHAT)]:
        answer = ask(port, path, headers=headers, method=method)
        assert refusal(answer)[0] == 403
        assert "Access-Control-Allow-Origin" not in answer.headers


@pytest.mark.parametrize("host", ["localhost:80", "LOCALHOST.", "[::1]:80", "127.0.0.2"])
def test_it_answers_to_localhost_and_to_addresses(port, host):
    assert ask(port, "/v1/models", headers={"Host": host, "Sec-Fetch-Site": "none"}).status == 200


def test_allowed_origins_and_hosts_get_in(guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}
    preflight = ask(guarded.port, CHAT, headers={"Origin": PAGE, **asking}, method="OPTIONS")
    headers = {"Origin": PAGE, "Host": "box.test:8000", "Authorization": f"bearer {KEY}"}
    for answer in (preflight, ask(guarded.port, "/v1/models", headers=headers)):
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    for other in ({"Origin": f"{PAGE}0"}, {"Host": "other.test"}):
        assert ask(guarded.port, "/v1/models", headers=headers | other).status == 403


def test_the_key_is_needed_for_all_but_health(guarded):
    assert guarded.client.models.list().data == []
    with client_of(guarded.port, KEY[:-1]) as client, pytest.raises(openai.AuthenticationError):
        client.models.list()
    for given in ("", KEY, f"Basic {KEY}", f"Bearer {KEY}x", "Bearer é"):
        for path in (CHAT, "/absent"):
            assert refusal(ask(guarded.port, path, b"{", {"Authorization": given}))[0] == 401
    assert ask(guarded.port, "/health").status == 200


def message(**fields):
    return HELLO | {"messages": [{"role": "user", **fields}]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"model": ', "not valid JSON"),
        (b'{"model": "\xff"}', "not valid JSON"),
        (b'{"model": "\\ud800"}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"seed": %s}' % (b"9" * 5000), "not valid JSON"),
        (b"[]", "must be an object"),
        (b"[" * 65 + b"]" * 65, "nested more than 64"),
        (b'["\\\\", ' + b'{"a":' * 100_000, "nested more than 64"),
        (b"[" + b"0," * 400_000 + b"0]", "more than 300000 values"),
        ({"model": "absent"}, "messages: Field required"),
        (HELLO | {"messages": []}, "messages: List should have at least 1"),
        (HELLO | {"messages": [{"role": "king"}]}, "messages[0].role"),
        (message(content=7), "messages[0].content"),
        (message(content=[{"type": "image_url", "image_url": {}}]), "image_url is not supported"),
        (HELLO | {"temperature": "1"}, "temperature"),
        (HELLO | {"temperature": 2.5}, "temperature"),
        (HELLO | {"max_tokens": True}, "max_tokens"),
        (HELLO | {"n": 10**9}, "n: "),
        (HELLO | {"stop": [""]}, "stop[0]"),
        (HELLO | {"store": True}, "store"),
        (HELLO | {"modalities": ["audio"]}, "modalities[0]"),
        (HELLO | {"prediction": {}}, "prediction is not supported"),
        (HELLO | {"stream_options": {"x": 1}}, "stream_options.x is not supported"),
        (HELLO | {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        (HELLO | {"top_logprobs": 2}, "needs logprobs"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_malformed_request_is_told_its_fault(port, body, words):
    status, said = refusal(ask(port, CHAT, body))
    assert status == 400 and words in said


def test_brackets_in_text_and_nulls_are_no_fault(port):
    body = message(content='\\"[{,' * 400_000) | {"audio": None, "seed": None}
    assert refusal(ask(port, CHAT, body)) == (404, "there is no model 'absent'. The models are ")


def test_other_paths_methods_and_media_are_refused(port):
    assert refusal(ask(port, "/v1/models/../../etc"))[0] == 404
    assert refusal(ask(port, "/v1/responses", {}))[0] == 404
    assert refusal(ask(port, CHAT))[0] == 405
    assert refusal(ask(port, CHAT, HELLO, {"Content-Type": "text/plain"}))[0] == 415
    assert refusal(ask(port, "/v1/audio/transcriptions", {"file": "a.wav"}))[0] == 415
    for kind in ("multipart/form-data", "multipart/form-data; boundary=x"):
        answer = ask(port, "/v1/audio/transcriptions", b"junk", {"Content-Type": kind})
        assert refusal(answer)[0] == 400


def test_an_oversized_request_is_refused_with_or_without_its_length(port):
    unsent = ask(port, CHAT, b"{", JSON | {"Content-Length": str(10**12)})
    chunked = ask(port, CHAT, (b" " * 2**20 for _ in range(9)))
    assert refusal(unsent) == refusal(chunked)
    assert unsent.status == 413


def test_a_body_that_stalls_is_given_up(port, monkeypatch):
    monkeypatch.setattr(exchange, "_PATIENCE", 0.01)
    connection = send(port, CHAT, b"{", JSON | {"Content-Length": "9"})
    answer = connection.getresponse()
    assert answer.status == 408 and "error" in json.load(answer)
    connection.close()
