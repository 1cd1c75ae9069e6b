"""Decides who may ask, from a request's headers alone."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from castiron._server.errors import ApiError

HEALTH = "/health"  # it needs no key

_HOST = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[^:]+?)\.?)(?::\d*)?")


@dataclass(frozen=True)
class Access:
    """Origins and hosts are in lower case. Among them, "*" stands for any."""

    key: str | None = None
    origins: Collection[str] = ()
    hosts: Collection[str] = ()

    def check_host(self, headers: Headers) -> None:
        """By DNS rebinding, another site's page can share our origin, but only under its name."""
        found = _HOST.fullmatch(headers.get("host", "localhost").lower())
        name = found["address"] or found["name"] if found else ""
        if not (_is_address(name) or {name, "*"} & {"localhost", *self.hosts}):
            raise ApiError(
                403,
                f"the server does not answer to the name {name!r}. Use its IP address, or start "
                "it with --allow-host",
                code="host_not_allowed",
            )

    def check_origin(self, headers: Headers) -> None:
        """Browsers send some requests without asking first, so CORS alone would let them run."""
        origin = headers.get("origin")
        if origin is None:  # as for an image or a script
            is_own = headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        else:
            is_own = origin.partition("://")[2] == headers.get("host")
        if not (is_own or {origin, "*"} & {*self.origins}):
            raise ApiError(
                403,
                "the server takes no requests from pages of other origins, unless it is started "
                "with --allow-origin",
                code="origin_not_allowed",
            )

    def check_key(self, headers: Headers) -> None:
        if self.key is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(_digest(given.strip()), _digest(self.key))
        if not (is_right and scheme.lower() == "bearer"):
            raise ApiError(
                401,
                "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`",
                code="invalid_api_key",
            )


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._access.check_host(headers)
            self._access.check_origin(headers)
            if scope["path"] != HEALTH:
                self._access.check_key(headers)
        except ApiError as error:
            await error.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: str) -> bytes:
    """Digests are of one length, so the time to compare them does not tell the key's."""
    return hashlib.sha256(key.encode()).digest()
