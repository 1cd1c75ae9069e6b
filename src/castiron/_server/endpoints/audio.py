"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from castiron._server.errors import ApiError
from castiron._server.exchange import event, event_stream, media_type
from castiron._server.models import admit
from castiron._server.parameters import List, Parameters, validated
from castiron.speech import Segment, SpeechModel, Transcript
from castiron.speech._audio import TooLong
from castiron.speech._ctc import Ctc

_LONGEST = 3600  # seconds. A small file can decode to far more.
_MOST_FIELDS, _LARGEST_FIELD = 32, 1 << 16
_FIGURES = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")


class Transcribing(Parameters):
    model_config = ConfigDict(strict=False)  # a form has only text

    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    temperature: Annotated[float, Field(ge=0, le=1)] | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: List[Literal["segment", "word"]] = Field(default_factory=list)
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"


async def transcribe(request: Request) -> Response:
    return await _answer(request, None)


async def translate(request: Request) -> Response:
    return await _answer(request, "translate")


async def _answer(request: Request, task: str | None) -> Response:
    audio, given = await _read_form(request)
    is_timed = given.response_format not in ("json", "text")
    if given.timestamp_granularities and given.response_format != "verbose_json":
        message = "timestamp_granularities needs the response_format verbose_json"
        raise ApiError(400, message, "timestamp_granularities")
    if given.stream and is_timed:
        raise ApiError(400, "only the response_format json or text can be streamed", "stream")
    name, model, ticket = admit(request, given.model, SpeechModel)
    if "word" in given.timestamp_granularities and not isinstance(model._decoder, Ctc):
        message = f"{name} gives the times of segments, and not of words"
        raise ApiError(400, message, "timestamp_granularities")

    def listen() -> Iterator[Segment | Transcript]:
        options = given.model_dump(include={"language", "prompt", "temperature"})
        options["timestamps"] = is_timed or None
        try:
            segments = model.stream(audio, task=task, max_seconds=_LONGEST, **options)
        except TooLong:
            message = f"the audio is longer than {_LONGEST} s. Send it in parts"
            raise ApiError(400, message, "file") from None
        yield from segments
        yield segments.transcript()

    parts = ticket.run([listen()])
    first = await anext(parts)  # so that bad audio gets its status even in a stream
    if given.stream:
        return event_stream(_events(first, parts))
    transcript = [first, *[part async for part in parts]][-1]
    assert isinstance(transcript, Transcript)
    return _formatted(transcript, given, task or "transcribe")


async def _read_form(request: Request) -> tuple[bytes, Transcribing]:
    if media_type(request.headers) != "multipart/form-data":
        raise ApiError(415, "the request must be multipart/form-data, with the audio as `file`")
    limits = {"max_files": 1, "max_fields": _MOST_FIELDS, "max_part_size": _LARGEST_FIELD}
    async with request.form(**limits) as form:
        if not isinstance(file := form.get("file"), UploadFile):
            raise ApiError(400, "file must be an upload: the server opens no path or URL", "file")
        fields = {
            name.removesuffix("[]"): form.getlist(name) if name.endswith("[]") else value or None
            for name, value in form.items()
            if name != "file"
        }
        return await file.read(), validated(Transcribing, fields)


async def _events(
    part: Segment | Transcript, rest: AsyncIterator[Segment | Transcript]
) -> AsyncIterator[str]:
    text, sent = "", 0
    while isinstance(part, Segment):
        text = (text + " " * bool(part.words) + part.text).lstrip()  # Whisper's have their spaces
        if delta := text[sent:].rstrip():
            yield event({"type": "transcript.text.delta", "delta": delta})
            sent += len(delta)
        part = await anext(rest)
    yield event({"type": "transcript.text.done", "text": part.text})


def _formatted(transcript: Transcript, given: Transcribing, task: str) -> Response:
    fields: dict[str, Any] = {
        "text": transcript.text,
        "usage": {"type": "duration", "seconds": math.ceil(transcript.duration)},
    }
    match given.response_format:
        case "text":
            return PlainTextResponse(f"{transcript.text}\n")
        case "srt":
            return PlainTextResponse(transcript.to_srt())
        case "vtt":
            return PlainTextResponse(transcript.to_vtt(), media_type="text/vtt")
        case "verbose_json":
            fields |= {
                "task": task,
                "language": transcript.language,
                "duration": transcript.duration,
            }
            wanted, segments = given.timestamp_granularities or ["segment"], transcript.segments
            if "segment" in wanted:
                fields["segments"] = [_segment(*each) for each in enumerate(segments)]
            if "word" in wanted:
                words = (word for segment in segments for word in segment.words)
                fields["words"] = [{"word": x.text, "start": x.start, "end": x.end} for x in words]
    return JSONResponse(fields)


def _segment(number: int, segment: Segment) -> dict[str, Any]:
    fields = {
        name: getattr(segment, name) for name in ("start", "end", "text", "tokens", *_FIGURES)
    }
    return {"id": number, "seek": round(100 * segment.start), **fields}
