"""The worker's side: it holds one engine's model, and all engines are measured by this code."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import castiron
from harness.timing import timed

Transcribe = Callable[[np.ndarray], str]  # of samples at 16 kHz

_transcribe: Transcribe


def load_castiron(threads: int, file: Path) -> Transcribe:
    model = castiron.speech.load(file, threads)
    return lambda x: model.transcribe(x, sampling_rate=16000, language="en", timestamps=True).text


def load_faster_whisper(threads: int, folder: Path, compute_type: str) -> Transcribe:
    from faster_whisper import WhisperModel

    model = WhisperModel(str(folder), "cpu", compute_type=compute_type, cpu_threads=threads)
    greedy = {"beam_size": 1, "best_of": 1, "temperature": 0, "condition_on_previous_text": False}
    return lambda x: "".join(each.text for each in model.transcribe(x, "en", **greedy)[0])


def load_whisper_cpp(threads: int, shim_file: Path, file: Path, flash: bool) -> Transcribe:
    shim = ctypes.CDLL(str(shim_file))
    shim.shim_open.restype, shim.shim_text.restype = ctypes.c_void_p, ctypes.c_char_p
    if not (handle := ctypes.c_void_p(shim.shim_open(bytes(file), flash))):
        raise RuntimeError(f"whisper.cpp cannot load {file}")

    def transcribe(samples: np.ndarray) -> str:
        if (count := shim.shim_transcribe(handle, samples.ctypes, len(samples), threads)) < 0:
            raise RuntimeError("whisper.cpp failed")
        return b"".join(shim.shim_text(handle, each) for each in range(count)).decode()

    return transcribe


def start(load: Callable[..., Transcribe], *arguments: Any) -> None:
    global _transcribe
    _transcribe = load(*arguments)


def take_turn(samples: np.ndarray) -> tuple[float, str]:
    return timed(lambda: _transcribe(samples))
