"""What Python and the headers must agree on. Each has one source, on one side or the other."""

import re
from pathlib import Path

from castiron._ir.int16 import INT16_INPUT_LENGTH, INT16_PART
from castiron._ir.matrices import LEADING_PERCENT
from castiron._ir.ops import MOST_DEPTHWISE_LINES
from castiron._ir.quantised import GROUP, HALF_RUN

# Those that are part of an operator's definition. Each generated file starts with them.
SUPPLIED = {
    "GROUP": GROUP,
    "HALF_RUN": HALF_RUN,
    "INT16_PART": INT16_PART,
    "INT16_INPUT_LENGTH": INT16_INPUT_LENGTH,
    "MOST_DEPTHWISE_LINES": MOST_DEPTHWISE_LINES,
    "LEADING_PERCENT": LEADING_PERCENT,
}

_HEADERS = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("*.h"))

# The headers' enumerators that are plain numbers.
LIMITS = {name: int(n) for name, n in re.findall(r"\b([A-Z\d_]+) = (\d+)(?=,| })", _HEADERS)}

# The activations that take several vectors at once.
BATCHED_ACTIVATIONS = frozenset(re.findall(r"INLINE void each_(\w+)\(", _HEADERS))
