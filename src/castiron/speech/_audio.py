"""Reads audio as mono float32 at a model's rate. FFmpeg's libraries decode and resample it."""

import contextlib
import io
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from castiron._support.distribution import require
from castiron._support.errors import InputError
from castiron._support.notes import tell

Audio = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | np.ndarray

MAX_SECONDS = 4 * 3600
_RATES = range(1000, 768_001)
_MOST_CHANNELS = 64
_LOUDEST = 1e6  # full scale is 1, and far louder samples would overflow a spectrum
_BLOCK = 1 << 16  # samples
# Containers that hold their own audio. FFmpeg has others that open the files or URLs they name.
_FORMATS = """aac ac3 aiff amr ape asf au avi caf eac3 flac flv matroska mov mp3 mpeg mpegts
    nistsphere ogg w64 wav wv""".split()
_OPTIONS = {"format_whitelist": ",".join(_FORMATS), "protocol_whitelist": "none"}

_Block = tuple[np.ndarray, int]  # [channels, samples], and their rate


class TooLong(InputError):
    """The audio goes on past `max_seconds`."""


def read_audio(
    audio: Audio, rate: int, given_rate: int | None = None, max_seconds: float = MAX_SECONDS
) -> np.ndarray:
    """An array is at `given_rate`. A file says its own."""
    if not (isinstance(max_seconds, numbers.Real) and max_seconds > 0):
        raise InputError(f"max_seconds must be a number above 0, got {max_seconds!r}")
    with contextlib.ExitStack() as stack:
        if hasattr(audio, "__array__"):
            name, blocks = "the audio", _array_blocks(audio, given_rate)
        elif given_rate is not None:
            raise InputError("sampling_rate is for an array of samples: a file says its own")
        else:
            name, file = _opened(audio, stack)
            blocks = stack.enter_context(contextlib.closing(_file_blocks(file, name)))
        samples = bytearray()  # it grows in place, where joining the pieces would hold them twice
        for piece in _resampled(_mono(blocks, name, max_seconds), rate):
            samples += piece.data
    return np.frombuffer(samples, np.float32)


def _opened(audio: Any, stack: contextlib.ExitStack) -> tuple[str, IO[bytes]]:
    """FFmpeg never gets a name, which it could take for a URL. It needs to seek in some formats."""
    name = "the audio"
    if isinstance(audio, str | os.PathLike):
        name = os.fsdecode(audio)
        try:
            audio = stack.enter_context(open(audio, "rb"))  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise InputError(f"{name}: {getattr(error, 'strerror', error)}") from None
    elif not (isinstance(audio, bytes | bytearray | memoryview) or hasattr(audio, "read")):
        raise InputError(
            "the audio must be a path, a file's bytes, an open file, or an array of samples; got "
            f"{type(audio).__name__}"
        )
    if isinstance(audio, io.TextIOBase) or getattr(audio, "closed", False):
        raise InputError("the audio's file must be open, in binary mode")
    if hasattr(audio, "read"):
        if hasattr(audio, "seekable") and audio.seekable() and audio.tell() == 0:
            return name, audio
        audio = audio.read()
    return name, io.BytesIO(audio)


class _Nameless:
    """So that a file's contents alone tell its format, and a seek out of it is only refused."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.read, self.tell = file, file.read, file.tell

    def seek(self, offset: int, whence: int) -> int:
        try:
            self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1
        return self.tell()


def _file_blocks(file: IO[bytes], name: str) -> Any:
    require("Reading audio", "speech", "av", error=InputError)
    import av

    if not file.read(1):
        raise InputError(f"{name} is empty")
    file.seek(0)
    decoded = damaged = 0
    try:
        with av.open(_Nameless(file), "r", options=_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InputError(f"{name} has no sound track")
            for packet in container.demux(container.streams.audio[0]):
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    damaged, frames = damaged + 1, []
                for frame in frames:
                    decoded += 1
                    yield _samples_of(frame), frame.sample_rate
    except av.FFmpegError:
        damaged += 1
    if damaged and not decoded:
        raise InputError(
            f"{name} is damaged, or is not audio in a known format, such as WAV, FLAC, MP3, Ogg, "
            "M4A or WebM"
        )
    if damaged:
        tell([f"Part of {name} is damaged or cut off, and is left out."])


def _samples_of(frame: Any) -> np.ndarray:
    from av.audio.frame import format_dtypes

    dtype = np.dtype(format_dtypes.get(frame.format.name, np.int64))
    channels, count = frame.layout.nb_channels, frame.samples
    if not frame.format.is_planar:
        return np.frombuffer(frame.planes[0], dtype, channels * count).reshape(count, channels).T
    return np.stack([np.frombuffer(plane, dtype, count) for plane in frame.planes[:channels]])


def _array_blocks(audio: Any, rate: object) -> Iterator[_Block]:
    """The longer of two axes is time."""
    if not isinstance(rate, numbers.Integral):
        raise InputError(f"an array of samples needs its sampling_rate, an integer; got {rate!r}")
    samples = np.asarray(audio.detach() if hasattr(audio, "detach") else audio)
    if samples.dtype.kind != "f" and samples.dtype not in (np.uint8, np.int16, np.int32):
        raise InputError(f"samples must be floats, int16, int32 or uint8; got {samples.dtype}")
    if not (samples.ndim == 1 or (samples.ndim == 2 and min(samples.shape) <= _MOST_CHANNELS)):
        raise InputError(
            f"samples must have an axis for time, and perhaps one for up to {_MOST_CHANNELS} "
            f"channels; got the shape {list(samples.shape)}"
        )
    samples = np.atleast_2d(samples)
    samples = samples.T if samples.shape[0] > samples.shape[1] else samples
    for start in range(0, samples.shape[1] if samples.size else 0, _BLOCK):
        yield samples[:, start : start + _BLOCK], int(rate)


def _mono(blocks: Iterable[_Block], name: str, max_seconds: float) -> Iterator[_Block]:
    seconds = 0.0
    for block, rate in (each for each in blocks if each[0].size):
        if rate not in _RATES:
            raise InputError(
                f"{name} has a sampling rate of {rate} Hz, and it must be from {_RATES[0]} to "
                f"{_RATES[-1]}"
            )
        seconds += block.shape[1] / rate
        if seconds > max_seconds and not math.isclose(seconds, max_seconds):
            raise TooLong(
                f"{name} is longer than {max_seconds:g} s. Cut it up, or give a higher max_seconds"
            )
        with np.errstate(over="ignore", invalid="ignore"):
            mono = block.mean(axis=0, dtype=np.float32, keepdims=True)
        if block.dtype.kind != "f":
            half = 2.0 ** (8 * block.itemsize - 1)
            mono = (mono - half * (block.dtype.kind == "u")) / np.float32(half)
        elif not np.abs(mono).max() <= _LOUDEST:
            raise InputError(f"{name} has samples that are NaN, or far outside -1 to 1")
        yield mono, rate


def _resampled(blocks: Iterable[_Block], rate: int) -> Iterator[np.ndarray]:
    """A stream can change its rate on the way."""
    for own_rate, run in itertools.groupby(blocks, lambda block: block[1]):
        if own_rate == rate:
            yield from (samples[0] for samples, _ in run)
            continue
        require("Resampling audio", "speech", "av", error=InputError)
        import av

        resampler = av.AudioResampler("flt", "mono", rate)
        for samples, _ in run:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "flt", "mono")
            frame.sample_rate = own_rate
            yield from (each.to_ndarray()[0] for each in resampler.resample(frame))
        yield from (each.to_ndarray()[0] for each in resampler.resample(None))
