"""The records and constants of a file, read from the header in which the runtime defines them."""

import ast
import os
import re
import struct
from collections.abc import Iterator
from types import SimpleNamespace

_PATH = os.path.join(os.path.dirname(__file__), os.pardir, "_runtime", "format.h")
with open(_PATH, encoding="utf-8") as _file:
    _SOURCE = _file.read()
_DEFINITIONS = dict(re.findall(r"^#define (\w+) (.+)$", _SOURCE, re.MULTILINE))
_STRUCTS = {name: body for body, name in re.findall(r"typedef struct \{([^}]*)\} (\w+);", _SOURCE)}
_CODES = {"char": "s", "uint32_t": "I", "uint64_t": "Q", "int64_t": "q"}


class Record:
    """Packs and unpacks one C struct by the names of its fields."""

    def __init__(self, name: str) -> None:
        fields = re.findall(r"^ +(\w+) (\w+)(?:\[(\d+)\])?;", _STRUCTS[name], re.MULTILINE)
        self._names = [field for _, field, _ in fields]
        self._layout = struct.Struct("<" + "".join(n + _CODES[kind] for kind, _, n in fields))
        self.size = self._layout.size

    def pack(self, **values: int | bytes) -> bytes:
        return self._layout.pack(*(values[name] for name in self._names))

    def unpack_all(self, data: memoryview) -> Iterator[SimpleNamespace]:
        for values in self._layout.iter_unpack(data):
            yield SimpleNamespace(**dict(zip(self._names, values, strict=True)))

    def unpack_first(self, data: memoryview) -> SimpleNamespace:
        return next(self.unpack_all(data[: self.size]))


MAGIC: bytes = ast.literal_eval("b" + _DEFINITIONS["FORMAT_MAGIC"])
VERSION = int(_DEFINITIONS["FORMAT_VERSION"])
SECTION_ALIGNMENT = int(_DEFINITIONS["SECTION_ALIGNMENT"])
DELEGATE_NAME_BYTES = int(_DEFINITIONS["DELEGATE_NAME_BYTES"])
SECTION_REQUIRED = int(_DEFINITIONS["SECTION_REQUIRED"])
PORT_WRITTEN = int(_DEFINITIONS["PORT_WRITTEN"])
BUILD_STRICT_MATH = int(_DEFINITIONS["BUILD_STRICT_MATH"])
BUILD_CUDA = int(_DEFINITIONS["BUILD_CUDA"])
BUILD_PACKS = int(_DEFINITIONS["BUILD_PACKS"])
CONVENTION_PORTABLE = int(_DEFINITIONS["CONVENTION_PORTABLE"])

HEADER = Record("header_record")
SECTION = Record("section_record")
STATE = Record("state_record")
PTX = Record("ptx_record")
PACKER = Record("packer_record")
RELEASE = Record("release_record")
CONVENTION = Record("convention_record")
TABLES = {
    b"METH": Record("method_record"),
    b"PORT": Record("port_record"),
    b"DIMS": Record("dim_record"),
    b"BILD": Record("build_record"),
    b"ROUT": Record("routine_record"),
    b"LAYR": Record("layer_record"),
    b"LIST": Record("item_record"),
}
