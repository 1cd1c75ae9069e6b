"""Files of any kind, packed so that a weight of `weights.py` costs about one bit.

The top bit of every 16 is kept apart. What is left of a row of such weights is one number repeated.
The signs of a model's several programs lie close enough together that LZMA stores them once.
"""

import json
import lzma
from collections.abc import Mapping
from pathlib import Path

import numpy as np

_SIGN = np.uint16(0x8000)
_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 2, "dict_size": 64 << 20}]


def pack(path: Path, files: Mapping[str, bytes]) -> None:
    # Each file's signs start at a whole byte, or equal weights would not give equal bytes.
    words = [np.frombuffer(data + bytes(-len(data) % 16), np.uint16) for data in files.values()]
    with lzma.open(path, "wb", filters=_FILTERS) as stream:
        stream.write(json.dumps({name: len(data) for name, data in files.items()}).encode() + b"\n")
        stream.writelines(np.packbits(each >= _SIGN).tobytes() for each in words)
        stream.writelines((each & ~_SIGN).tobytes() for each in words)


def unpack(path: Path, folder: Path) -> None:
    with lzma.open(path) as stream:
        sizes = json.loads(stream.readline())
        signs = [np.frombuffer(stream.read(-(-size // 16)), np.uint8) for size in sizes.values()]
        for (name, size), packed in zip(sizes.items(), signs, strict=True):
            rest = np.frombuffer(stream.read(16 * len(packed)), np.uint16)
            words = rest | np.unpackbits(packed) * _SIGN
            (folder / name).write_bytes(words.view(np.uint8)[:size])
