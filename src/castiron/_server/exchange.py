"""One request's life: its body is read, and its work lasts only while its client stays."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterable
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from castiron._server.errors import ApiError, as_api_error

_MIB = 1 << 20
_LARGEST_JSON, _LARGEST_FORM = 8 * _MIB, 26 * _MIB
_PATIENCE = 30  # seconds to wait for more of a body


def event(data: Any) -> str:
    """A server-sent event. It is ASCII, since some clients take U+2028 for the end of a line."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def event_stream(events: AsyncIterable[str]) -> Response:
    return StreamingResponse(
        events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
    )


def media_type(headers: Headers) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()


class Exchanges:
    """Gives each request an ExitStack, `request.state.cleanup`, and answers any error."""

    def __init__(self, app: ASGIApp, stopping: asyncio.Event) -> None:
        self._app, self._stopping = app, stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last: Message = {}

        async def send_and_note(message: Message) -> None:
            nonlocal last
            await send(message)
            last = message

        try:
            await self._serve(scope, receive, send_and_note)
        except ClientDisconnect:
            pass
        except Exception as cause:
            error = as_api_error(cause)
            if not last:
                await error.response()(scope, receive, send)
            elif last.get("more_body", last["type"] == "http.response.start"):
                await send({"type": "http.response.body", "body": event(error.body()).encode()})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, has_body = asyncio.Queue[Message](), asyncio.Event()

        async def listen() -> None:
            data = await _read_body(Headers(scope=scope), receive)
            body.put_nowait({"type": "http.request", "body": data})
            has_body.set()
            await receive()  # nothing but the end can come

        async def answer() -> None:
            await has_body.wait()
            with contextlib.ExitStack() as cleanup:
                await self._app({**scope, "state": {"cleanup": cleanup}}, body.get, send)

        async def wait_for_stop() -> None:
            await self._stopping.wait()
            raise ApiError(503, "the server is stopping")

        tasks = [asyncio.create_task(each()) for each in (answer, listen, wait_for_stop)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result


async def _read_body(headers: Headers, receive: Receive) -> bytes:
    most = _LARGEST_FORM if media_type(headers) == "multipart/form-data" else _LARGEST_JSON
    body, has_more = bytearray(), True
    while max(len(body), int(headers.get("content-length", 0))) <= most:
        if not has_more:
            return bytes(body)
        try:
            async with asyncio.timeout(_PATIENCE):
                message = await receive()
        except TimeoutError:
            raise ApiError(408, f"no more of the request came in {_PATIENCE} s") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message.get("body", b"")
        has_more = message.get("more_body", False)
    raise ApiError(413, f"the request is larger than {most // _MIB} MiB. Send less at a time")
