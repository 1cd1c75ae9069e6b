"""Reads a request's parameters. One that is unknown, or cannot be honoured, is refused."""

from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic
import pydantic_core
from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from starlette.requests import Request

from castiron._server.errors import ApiError
from castiron._server.exchange import media_type

T = TypeVar("T")
P = TypeVar("P", bound="Parameters")


def _some(texts: T) -> T:
    if texts == []:
        raise ValueError("the list is empty")
    return texts


List = Annotated[list[T], Field(fail_fast=True)]
Texts = Annotated[str | List[str] | List[int] | List[List[int]], AfterValidator(_some)]

_DEEPEST, _MOST_VALUES = 64, 300_000
_LONGEST_PATH = 200
_NOT_STRUCTURE = bytes({*range(256)} - {*b'"[]{},'})


class Parameters(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _only_known(cls, given: Any) -> Any:
        """A null is as good as nothing."""
        if not isinstance(given, dict):
            raise ValueError("it must be an object")
        given = {name: value for name, value in given.items() if value is not None}
        known = {field.alias or name for name, field in cls.__pydantic_fields__.items()}
        if (name := next((x for x in given if x not in known), None)) is not None:
            raise _Unsupported(name)
        return given


class _Unsupported(ValueError):
    """It takes a parameter's name."""


def listed_texts(texts: Any) -> list[str | list[int]]:
    """Each of those in `Texts`."""
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else list(texts)


async def read_parameters(request: Request, kind: type[P]) -> P:
    if media_type(request.headers) != "application/json":
        raise ApiError(415, "the request must be JSON, with `Content-Type: application/json`")
    return validated(kind, parse_json(await request.body(), "the request"))


def parse_json(text: bytes, what: str) -> Any:
    """Its size is checked first, on the bytes, so that a refusal is quick."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    opens = (marks == ord("[")) | (marks == ord("{"))
    if np.count_nonzero(opens | (marks == ord(","))) > _MOST_VALUES:
        raise ApiError(400, f"{what} has more than {_MOST_VALUES} values. Send less at a time")
    closes = (marks == ord("]")) | (marks == ord("}"))
    if (opens.astype(np.int8) - closes).cumsum(dtype=np.int32).max(initial=0) > _DEEPEST:
        raise ApiError(400, f"{what} is nested more than {_DEEPEST} deep")
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"{what} is not valid JSON: {error}") from None


def validated(kind: type[P], given: Any) -> P:
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        # A union has an error for each of its types. The one that got furthest is the one meant.
        problems = [(_path(given, each), each) for each in error.errors(include_url=False)]
        path, problem = max(problems, key=lambda pair: len(pair[0]))
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, _Unsupported):
        path = f"{path}.{cause}".lstrip(".")[:_LONGEST_PATH]
        raise ApiError(400, f"{path} is not supported. Leave it out", path, "unsupported_parameter")
    raise ApiError(400, f"{path or 'the request'}: {cause or problem['msg']}", path or None)


def _path(given: Any, problem: pydantic_core.ErrorDetails) -> str:
    """As in `messages[0].role`. Pydantic's has the names of a union's types in it too."""
    path = ""
    for step in problem["loc"]:
        if isinstance(given, list) and isinstance(step, int):
            path, given = f"{path}[{step}]", given[step]
        elif isinstance(given, dict) and given.get(step) is not None:
            path, given = f"{path}.{step}", given[step]
    missing = f".{problem['loc'][-1]}" if problem["type"] == "missing" else ""
    return (path + missing).lstrip(".")[:_LONGEST_PATH]
