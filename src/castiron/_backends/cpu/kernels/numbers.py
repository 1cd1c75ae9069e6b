"""The kinds of number that a register tile multiplies, and what each costs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Numbers:
    name: str
    code: int  # as in word_tile.h
    per_word: int = 1  # inputs in 32 bits
    weight_bytes: int = 4  # for each word and output
    vector_registers: int = 1  # for each vector of weights
    spare_registers: int = 0
    # For one word: to multiply and add one vector, to unpack one of weights, and to unpack a row.
    product_cycles: float = 0.5
    vector_cycles: float = 0
    row_cycles: float = 0
    latency: int = 4


FLOATS = Numbers("", 0)
HALF_WEIGHTS = Numbers("float16", 1, weight_bytes=2, vector_cycles=0.5)
BFLOATS = Numbers("bfloat16", 2, per_word=2, latency=6)
WIDENED_BFLOATS = Numbers("bfloat16", 2, 2, 4, 2, 2, 1, 0.5, 0.5, 8)
BYTE_DOTS = Numbers("int8", 3, per_word=4)
WIDENED_BYTES = Numbers("widened int8", 3, 4, 4, 2, 2, 1.2, 0.8, 0.5, 1)
BYTES_IN_PAIRS = Numbers("int8 in pairs", 4, 4, 4, 1, 1, 1, latency=1)
BYTES_IN_FOURS = Numbers("int8 in fours", 5, 4, 4, 2, 3, 0.9, latency=1)
SIGNED_BYTE_DOTS = Numbers("int8", 6, per_word=4, spare_registers=2, row_cycles=0.5)
NIBBLES = Numbers("int16 by int4", 7, 2, 1, 1, 1, 0.65, 1.5, latency=1)
