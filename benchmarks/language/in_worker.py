"""The worker's side: it holds one engine's model, and both engines are measured by this code."""

import ctypes
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import castiron
from harness.timing import timed

# Takes tokens and the position of the first, and gives the logits after the last.
Forward = Callable[[np.ndarray, int], np.ndarray]

PROMPT, GENERATED = 512, 128

_forward: Forward


def load_castiron(file: Path, threads: int) -> Forward:
    program = castiron.load(file, threads)
    prefill, decode = program.method("prefill"), program.method("decode")
    return lambda tokens, position: (decode if len(tokens) == 1 else prefill)(tokens, position)


def load_llama_cpp(
    shim_file: Path, file: Path, threads: int, context: int, flash_attention: bool, batch: int
) -> Forward:
    shim = ctypes.CDLL(str(shim_file))
    shim.shim_open.restype = shim.shim_decode.restype = ctypes.c_void_p
    handle = ctypes.c_void_p(shim.shim_open(bytes(file), threads, context, flash_attention, batch))
    if not handle:
        raise RuntimeError(f"llama.cpp cannot load {file}")
    logits_type = ctypes.c_float * shim.shim_vocabulary(handle)

    def forward(tokens: np.ndarray, position: int) -> np.ndarray:
        ids = tokens.astype(np.int32)
        address = shim.shim_decode(handle, ids.ctypes, len(ids), position)
        if not address:
            raise RuntimeError(f"llama.cpp failed at position {position}")
        return np.frombuffer(logits_type.from_address(address), np.float32)

    return forward


def start(load: Callable[..., Forward], *arguments: Any) -> None:
    global _forward
    _forward = load(*arguments)


def take_turn(tokens: np.ndarray) -> tuple[float, float]:
    """The seconds for the prompt, and for generating greedily after it."""

    def decode(logits: np.ndarray) -> None:
        for position in range(PROMPT, PROMPT + GENERATED):
            logits = _forward(logits.argmax(keepdims=True), position)

    prefill_seconds, logits = timed(lambda: _forward(tokens[:PROMPT], 0))
    return prefill_seconds, timed(lambda: decode(logits))[0]


def perplexity(passages: Sequence[np.ndarray]) -> float:
    """Each passage's first quarter is the prompt, and the rest is scored token by token."""
    losses = []
    for tokens in passages:
        start = 0
        for end in range(len(tokens) // 4, len(tokens)):
            logits = _forward(tokens[start:end], start).astype(np.float64)
            logits -= logits.max()
            losses.append(math.log(np.exp(logits).sum()) - logits[tokens[end]])
            start = end
    return math.exp(np.mean(losses))
