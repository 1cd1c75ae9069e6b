"""Errors in OpenAI's form."""

import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from castiron._support.errors import OUR_FAULT, Error, InputError
from castiron.llm._schema import Unsatisfied

_LONGEST_MESSAGE = 1000  # one may quote the request
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(HTTPException):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message[:_LONGEST_MESSAGE], _HEADERS.get(status))
        self.param, self.code = param, code

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status_code < 500 else "server_error"
        kind = _TYPES.get(self.status_code, usual)
        return {
            "error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        return JSONResponse(self.body(), self.status_code, self.headers)


def as_api_error(error: Exception) -> ApiError:
    """A fault is logged, but without its message, which could hold a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        found = ApiError(error.status_code, error.detail)
        found.headers = error.headers
        return found
    if isinstance(error, InputError | Unsatisfied):
        return ApiError(400, str(error))
    name, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("castiron").error("A request failed with %s:\n%s", name, frames)
    if isinstance(error, MemoryError):
        return ApiError(503, "the server is out of memory. Start it with a lower --parallel")
    return ApiError(500, str(error) if isinstance(error, Error) else f"{name}. {OUR_FAULT}")
