"""Turns the bytes of a file back into a Bundle. The runtime does the checking, and comes first."""

import json
from types import SimpleNamespace
from typing import Any

from castiron._container import records
from castiron._container.bundle import (
    Blob,
    Build,
    Bundle,
    Dim,
    Layer,
    Method,
    Parameter,
    Port,
    Routine,
)
from castiron._container.sections import blob_of, split_sections
from castiron._dtypes import DType
from castiron._errors import LoadError


def read_methods(file: memoryview) -> tuple[Method, ...]:
    """All that a call needs, for much less work than the whole Bundle."""
    return _Reader(file).description()[1]


def read_bundle(file: memoryview) -> Bundle:
    """Its weights and state are views of `file`."""
    reader = _Reader(file)
    producer, methods = reader.description()
    builds = tuple(reader.build(row, len(methods)) for row in reader.rows(b"BILD"))
    stored = reader.contents(b"STAT")
    state_bytes = records.STATE.unpack_first(stored).state_bytes
    state = Blob(state_bytes, blob_of(stored[records.STATE.size :]).pieces)
    return Bundle(methods, builds, state, producer, read_attachments(file), _regions(file))


def _regions(file: memoryview) -> tuple[tuple[str, memoryview], ...]:
    stored = (_view(x.contents) for x in split_sections(file) if x.tag == b"DLGT")
    cut = records.DELEGATE_NAME_BYTES
    return tuple((bytes(x[:cut]).partition(b"\0")[0].decode(), x[cut:]) for x in stored)


def read_attachments(file: memoryview) -> dict[str, bytes]:
    sections = (section for section in split_sections(file) if section.tag == b"ATCH")
    parts = (bytes(_view(section.contents)).partition(b"\0") for section in sections)
    return {name.decode(errors="replace"): contents for name, _, contents in parts}


class _Reader:
    def __init__(self, file: memoryview) -> None:
        self._sections = split_sections(file)
        self._by_tag = {section.tag: section.contents for section in self._sections}
        self._strings = bytes(self.contents(b"STRS"))

    def contents(self, tag: bytes) -> memoryview:
        return _view(self._by_tag[tag])

    def rows(self, tag: bytes, first: int = 0, count: int | None = None) -> list[SimpleNamespace]:
        record = records.TABLES[tag]
        end = None if count is None else (first + count) * record.size
        return list(record.unpack_all(self.contents(tag)[first * record.size : end]))

    def description(self) -> tuple[str, tuple[Method, ...]]:
        try:
            python = json.loads(bytes(self.contents(b"JSON")))
            pairs = zip(self.rows(b"METH"), python["methods"], strict=True)
            return str(python["producer"]), tuple(self._method(*pair) for pair in pairs)
        except (KeyError, TypeError, ValueError, RecursionError):
            raise LoadError("the file is damaged: its JSON section is not valid") from None

    def build(self, row: SimpleNamespace, method_count: int) -> Build:
        return Build(
            target=self._text(row.target),
            architecture=self._text(row.architecture),
            features=self._list(row.first_feature, row.feature_count),
            image=bytes(_view(self._sections[row.code_section].contents)),
            weights=self._sections[row.weights_section].contents,
            routines=tuple(map(self._routine, self.rows(b"ROUT", row.first_routine, method_count))),
            strict_math=bool(row.flags & records.BUILD_STRICT_MATH),
        )

    def _method(self, row: SimpleNamespace, python: dict[str, Any]) -> Method:
        port_rows = self.rows(b"PORT", row.first_port, row.input_count + row.output_count)
        ports = tuple(map(self._port, port_rows))
        return Method(
            name=self._text(row.name),
            inputs=ports[: row.input_count],
            outputs=ports[row.input_count :],
            parameters=tuple(
                Parameter(each["name"], each["tree"], each["positional"])
                for each in python["parameters"]
            ),
            result=python["result"],
        )

    def _port(self, row: SimpleNamespace) -> Port:
        dims = self.rows(b"DIMS", row.first_dim, row.rank)
        return Port(
            name=self._text(row.name),
            dtype=DType(row.dtype),
            shape=tuple(Dim(dim.lower, dim.upper, self._text(dim.name)) for dim in dims),
            written=bool(row.flags & records.PORT_WRITTEN),
        )

    def _routine(self, row: SimpleNamespace) -> Routine:
        return Routine(
            first_step=row.entry_step,
            layers=tuple(map(self._layer, self.rows(b"LAYR", row.first_layer, row.layer_count))),
            faults=self._list(row.first_fault, row.fault_count),
            size_slots=row.size_slots,
            arena_bytes=row.arena_bytes,
            scratch_bytes=row.scratch_bytes,
            live_bytes=row.live_bytes,
        )

    def _layer(self, row: SimpleNamespace) -> Layer:
        return Layer(
            kernel=self._text(row.kernel),
            operators=tuple(self._text(row.operators).split()),
            module=self._text(row.module),
            source=self._text(row.source),
            flops=row.flops,
        )

    def _list(self, first: int, count: int) -> tuple[str, ...]:
        return tuple(self._text(item.text) for item in self.rows(b"LIST", first, count))

    def _text(self, offset: int) -> str:
        return self._strings[offset : self._strings.index(0, offset)].decode(errors="replace")


def _view(section_contents: Blob) -> memoryview:
    [(_, array)] = section_contents.pieces
    return array.data
