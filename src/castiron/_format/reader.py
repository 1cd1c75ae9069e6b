"""Turns the bytes of a file back into a Bundle. The runtime does the checking, and comes first."""

from types import SimpleNamespace

from castiron._format import records
from castiron._format.bundle import Blob, Build, Bundle, GpuCode, Layer, Packer, Release, Routine
from castiron._format.sections import blob_of, split_sections
from castiron._format.tables import Tables, directory


def read_bundle(file: memoryview) -> Bundle:
    """Its weights and state are views of `file`."""
    reader = _Reader(file)
    producer, methods = reader.description()
    builds = tuple(reader.build(i, len(methods)) for i in range(len(reader.rows(b"BILD"))))
    stored = reader.contents[b"STAT"]
    state_bytes = records.STATE.unpack_first(stored).state_bytes
    state = Blob(state_bytes, blob_of(stored[records.STATE.size :]).pieces)
    return Bundle(methods, builds, state, producer, read_attachments(file), _regions(file))


def _regions(file: memoryview) -> tuple[tuple[str, memoryview], ...]:
    stored = _tagged(file, b"DLGT")
    cut = records.DELEGATE_NAME_BYTES
    return tuple((bytes(x[:cut]).partition(b"\0")[0].decode(), x[cut:]) for x in stored)


def read_attachments(file: memoryview) -> dict[str, bytes]:
    parts = (bytes(section).partition(b"\0") for section in _tagged(file, b"ATCH"))
    return {name.decode(errors="replace"): contents for name, _, contents in parts}


def _tagged(file: memoryview, tag: bytes) -> list[memoryview]:
    return [contents for entry, contents in directory(file) if entry.tag == tag]


class _Reader(Tables):
    def __init__(self, file: memoryview) -> None:
        super().__init__(file)
        self._sections = split_sections(file)

    def build(self, index: int, method_count: int) -> Build:
        [row] = self.rows(b"BILD", index, 1)
        return Build(
            target=self.text(row.target),
            architecture=self.text(row.architecture),
            features=self._list(row.first_feature, row.feature_count),
            image=bytes(_view(self._sections[row.code_section].contents)),
            weights=self._sections[row.weights_section].contents,
            routines=tuple(map(self._routine, self.rows(b"ROUT", row.first_routine, method_count))),
            strict_math=bool(row.flags & records.BUILD_STRICT_MATH),
            gpu=self._gpu(row.code_section + 1) if row.flags & records.BUILD_CUDA else None,
            portable=self._is_portable(index),
            packer=self._packer(row.code_section + 1) if row.flags & records.BUILD_PACKS else None,
        )

    def _is_portable(self, build: int) -> bool:
        if b"CALL" not in self.contents:
            return False
        conventions = list(records.CONVENTION.unpack_all(self.contents[b"CALL"]))
        return bool(conventions[build].flags & records.CONVENTION_PORTABLE)

    def _gpu(self, section: int) -> GpuCode:
        contents = _view(self._sections[section].contents)
        modules = bytes(contents[records.PTX.size :]).split(b"\0")[:-1]
        return GpuCode(tuple(modules), records.PTX.unpack_first(contents).counter_count)

    def _packer(self, section: int) -> Packer:
        contents = _view(self._sections[section].contents)
        rows = records.RELEASE.unpack_all(contents[records.PACKER.size :])
        releases = tuple(Release(**vars(row)) for row in rows)
        return Packer(**vars(records.PACKER.unpack_first(contents)), releases=releases)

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
            kernel=self.text(row.kernel),
            operators=tuple(self.text(row.operators).split()),
            module=self.text(row.module),
            source=self.text(row.source),
            flops=row.flops,
        )

    def _list(self, first: int, count: int) -> tuple[str, ...]:
        return tuple(self.text(item.text) for item in self.rows(b"LIST", first, count))


def _view(section_contents: Blob) -> memoryview:
    [(_, array)] = section_contents.pieces
    return array.data
