"""Reads the sections and tables of a file. The runtime does the checking, and comes first."""

import json
from types import SimpleNamespace
from typing import Any

from castiron._format import records
from castiron._format.methods import Dim, Method, Parameter, Port
from castiron._support.dtypes import DType
from castiron._support.errors import LoadError


def read_methods(file: memoryview) -> tuple[Method, ...]:
    """All that a call needs, for much less work than the whole Bundle."""
    return Tables(file).description()[1]


def directory(file: memoryview) -> list[tuple[SimpleNamespace, memoryview]]:
    """Each section's record, and a view of its contents."""
    size = records.HEADER.unpack_first(file).section_count * records.SECTION.size
    entries = records.SECTION.unpack_all(file[records.HEADER.size :][:size])
    return [(entry, file[entry.offset : entry.offset + entry.bytes]) for entry in entries]


class Tables:
    def __init__(self, file: memoryview) -> None:
        self.contents = {entry.tag: contents for entry, contents in directory(file)}
        self._strings = bytes(self.contents[b"STRS"])

    def rows(self, tag: bytes, first: int = 0, count: int | None = None) -> list[SimpleNamespace]:
        record = records.TABLES[tag]
        end = None if count is None else (first + count) * record.size
        return list(record.unpack_all(self.contents[tag][first * record.size : end]))

    def text(self, offset: int) -> str:
        return self._strings[offset : self._strings.index(0, offset)].decode(errors="replace")

    def description(self) -> tuple[str, tuple[Method, ...]]:
        try:
            python = json.loads(bytes(self.contents[b"JSON"]))
            pairs = zip(self.rows(b"METH"), python["methods"], strict=True)
            return str(python["producer"]), tuple(self._method(*pair) for pair in pairs)
        except (KeyError, TypeError, ValueError, RecursionError):
            raise LoadError("the file is damaged: its JSON section is not valid") from None

    def _method(self, row: SimpleNamespace, python: dict[str, Any]) -> Method:
        port_rows = self.rows(b"PORT", row.first_port, row.input_count + row.output_count)
        ports = tuple(map(self._port, port_rows))
        return Method(
            name=self.text(row.name),
            inputs=ports[: row.input_count],
            outputs=ports[row.input_count :],
            parameters=tuple(
                Parameter(each["name"], each["tree"], each["positional"])
                for each in python["parameters"]
            ),
            result=python["result"],
            assignments=tuple(python.get("assignments", ())),
            reaches=tuple(python.get("reaches", ())),
        ).with_complex_ports(python.get("complex", ()))

    def _port(self, row: SimpleNamespace) -> Port:
        dims = self.rows(b"DIMS", row.first_dim, row.rank)
        return Port(
            name=self.text(row.name),
            dtype=DType(row.dtype),
            shape=tuple(Dim(dim.lower, dim.upper, self.text(dim.name)) for dim in dims),
            written=bool(row.flags & records.PORT_WRITTEN),
        )
