"""Reads what a `.pte` holds, without ExecuTorch. Field numbers are those of its program.fbs."""

import mmap
import os
import stat
import struct
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from castiron._support.errors import LoadError

_IDENTIFIER = b"ET12"
_KINDS = dict(enumerate(("none", "int", "bool", "float", "tensor", "str"), 1))
_DTYPES = {
    **dict(enumerate("uint8 int8 int16 int32 int64 float16 float32 float64".split())),
    **{11: "bool", 15: "bfloat16", 27: "uint16", 28: "uint32", 29: "uint64"},
}
_KERNEL_CALL, _DELEGATE_CALL = 1, 2


@dataclass(frozen=True)
class Port:
    kind: str  # "tensor", or the type of a Python value
    dtype: str = ""
    shape: tuple[int, ...] = ()  # the largest, if it is dynamic
    dynamic: bool = False
    dim_order: tuple[int, ...] = ()  # outermost first
    value: Any = None  # of a number, as it was exported

    def __str__(self) -> str:
        if self.kind != "tensor":
            return self.kind
        order = list(self.dim_order)
        layout = "" if order == sorted(order) else f" in the order {order}"
        return f"{self.dtype} {'up to ' if self.dynamic else ''}{list(self.shape)}{layout}"


@dataclass(frozen=True)
class Method:
    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: Mapping[str, int]  # how many calls each has
    delegates: Mapping[str, int]
    planned_bytes: int


@dataclass(frozen=True)
class Contents:
    file_bytes: int
    methods: tuple[Method, ...]


def is_pte(path: str) -> bool:
    """By its contents or else its name, so that a damaged one gets the right message."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            start = file.read(8)
        if start[4:6] == _IDENTIFIER[:2] and start[6:].isdigit():
            return True
    return path.lower().endswith(".pte")


def read_contents(path: str) -> Contents:
    facts = os.stat(path)
    if not stat.S_ISREG(facts.st_mode):
        raise LoadError(f"{path}: cannot read the file: it is not a regular file")
    with open(path, "rb") as file:
        if (found := file.read(8)[4:]) != _IDENTIFIER:
            raise LoadError(
                f"{path}: not an ExecuTorch program that castiron can read: its identifier is "
                f"{found!r}, not {_IDENTIFIER!r}"
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                if (needed := _stated_size(data)) > len(data):
                    raise LoadError(
                        f"{path}: the file is cut short, at {len(data)} of {needed} bytes. "
                        "Copy or export it again."
                    )
                plans = _Table.at(data, 0).tables(1)
                return Contents(facts.st_size, tuple(map(_method, plans)))
            except (struct.error, IndexError):
                raise LoadError(
                    f"{path}: the file is damaged or cut short. Copy or export it again."
                ) from None


def _stated_size(data: mmap.mmap) -> int:
    """A program with segments has a header, which since its second form says where they end."""
    if data[8:12] != b"eh00":
        return 0
    length, program, base, segments = struct.unpack_from("<IQQQ", data, 12)
    return int(max(program, base + segments if length >= 32 else 0))


def _method(plan: "_Table") -> Method:
    values = plan.tables(2)
    operators = [".".join(filter(None, (x.text(0), x.text(1)))) for x in plan.tables(6)]
    delegates = [x.text(0) for x in plan.tables(7)]
    steps = [step for chain in plan.tables(5) for step in chain.tables(2)]

    def calls(kind: int, names: list[str]) -> dict[str, int]:
        called = (names[x.table(1).number(0, "i")] for x in steps if x.number(0, "B") == kind)
        return dict(sorted((dict.fromkeys(names, 0) | Counter(called)).items()))

    return Method(
        plan.text(0),
        tuple(_port(values[place]) for place in plan.numbers(3, "i")),
        tuple(_port(values[place]) for place in plan.numbers(4, "i")),
        calls(_KERNEL_CALL, operators),
        calls(_DELEGATE_CALL, delegates),
        sum(plan.numbers(8, "q")),
    )


def _port(value: "_Table") -> Port:
    kind = _KINDS.get(value.number(0, "B"), "list")
    if code := {"int": "q", "bool": "?", "float": "d"}.get(kind):
        return Port(kind, value=value.table(1).number(0, code))
    if kind != "tensor":
        return Port(kind, value=value.table(1).text(0) if kind == "str" else None)
    tensor = value.table(1)
    number = tensor.number(0, "b")
    dtype, dynamic = _DTYPES.get(number, f"type{number}"), bool(tensor.number(8, "b"))
    return Port(kind, dtype, tensor.numbers(2, "i"), dynamic, tensor.numbers(3, "B"))


@dataclass(frozen=True)
class _Table:
    """A FlatBuffers table. An offset that leaves the file raises struct.error or IndexError."""

    data: mmap.mmap
    start: int

    @classmethod
    def at(cls, data: mmap.mmap, pointer: int) -> "_Table":
        return cls(data, pointer + struct.unpack_from("<I", data, pointer)[0])

    def number(self, field: int, code: str) -> Any:
        place = self._place(field)
        return self._read(place, code) if place else struct.unpack_from(code, bytes(8))[0]

    def numbers(self, field: int, code: str) -> tuple[Any, ...]:
        first, count = self._vector(field)
        return struct.unpack_from(f"<{count}{code}", self.data, first)

    def text(self, field: int) -> str:
        return bytes(self.numbers(field, "B")).decode(errors="replace")

    def table(self, field: int) -> "_Table":
        if not (place := self._place(field)):
            raise IndexError(field)
        return self.at(self.data, place)

    def tables(self, field: int) -> list["_Table"]:
        first, _ = self._vector(field)
        offsets = enumerate(self.numbers(field, "I"))
        return [_Table(self.data, first + 4 * place + offset) for place, offset in offsets]

    def _vector(self, field: int) -> tuple[int, int]:
        if not self._place(field):
            return 0, 0
        start = self.table(field).start
        return start + 4, self._read(start, "I")

    def _place(self, field: int) -> int:
        """Zero for a field that has its default."""
        layout, slot = self.start - self._read(self.start, "i"), 4 + 2 * field
        offset = self._read(layout + slot, "H") if slot < self._read(layout, "H") else 0
        return self.start + offset if offset else 0

    def _read(self, place: int, code: str) -> Any:
        if place < 0:
            raise IndexError(place)
        return struct.unpack_from(f"<{code}", self.data, place)[0]
