"""The routes, and the server that runs them."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from typing import NoReturn

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from castiron._server.endpoints import audio, chat, completions, embeddings
from castiron._server.errors import as_api_error
from castiron._server.exchange import Exchanges
from castiron._server.guard import HEALTH, Access, Guard
from castiron._server.models import Served, find, served
from castiron._support.errors import InputError

_POSTS = {
    "/v1/chat/completions": chat.chat,
    "/v1/completions": completions.complete,
    "/v1/embeddings": embeddings.embed,
    "/v1/rerank": embeddings.rerank,
    "/v1/audio/transcriptions": audio.transcribe,
    "/v1/audio/translations": audio.translate,
}
_KEEP_ALIVE = 75  # seconds. Clients must give up an idle connection first, or they race the close.


class Server(uvicorn.Server):
    """When it is told to stop, it ends the requests that are open, and does not wait for them."""

    def __init__(self, models: Sequence[Served], access: Access) -> None:
        self._stopping = asyncio.Event()
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it quotes requests
        config = uvicorn.Config(
            _app(models, access, self._stopping),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            workers=1,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping.set()
        await super().shutdown(sockets)


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(
            f"cannot listen on port {port} of {host!r}: {cause}. Give another --port or --host"
        ) from None
    # asyncio turns off Nagle's algorithm only where a socket names its protocol.
    return socket.socket(family, kind, socket.IPPROTO_TCP, listener.detach())


def _app(models: Sequence[Served], access: Access, stopping: asyncio.Event) -> Starlette:
    routes = [
        Route(HEALTH, _health),
        Route("/v1/models", _list_models),
        Route("/v1/models/{name:path}", _describe_model),
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in _POSTS.items()),
    ]
    middleware = [Middleware(Guard, access), Middleware(Exchanges, stopping)]
    if access.origins:
        cors = Middleware(CORSMiddleware, access.origins, ["GET", "POST"], allow_headers=["*"])
        middleware.insert(0, cors)
    app = Starlette(False, routes, middleware, {HTTPException: _pass_on})
    app.router.redirect_slashes = False
    app.state.models = {model.name: model for model in models}
    return app


async def _pass_on(request: Request, error: Exception) -> NoReturn:
    """To `Exchanges`, in place of Starlette's answer in plain text."""
    found = as_api_error(error)
    if type(error) is HTTPException and error.status_code in (404, 405):
        found.detail = (
            f"there is no {request.method} {request.url.path[:100]}. The server has "
            f"GET /v1/models, and POST {', '.join(_POSTS)}"
        )
    raise found


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def _list_models(request: Request) -> Response:
    return JSONResponse(
        {"object": "list", "data": [x.describe() for x in served(request).values()]}
    )


async def _describe_model(request: Request) -> Response:
    return JSONResponse(find(request, request.path_params["name"]).describe())
