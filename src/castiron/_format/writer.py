"""Turns a Bundle into the bytes of a file."""

import json
from collections.abc import Iterable

import numpy as np

from castiron._format import records
from castiron._format.bundle import Blob, Build, Bundle, GpuCode, Method, Packer, Routine
from castiron._format.sections import Section, blob_of, digest, join_sections


def write_bundle(bundle: Bundle) -> memoryview:
    """The whole file, in memory that the runtime can borrow. It depends on `bundle` alone."""
    tables = _Tables()
    for method in bundle.methods:
        _add_method(tables, method)

    # Code and weights come first, so that their indices are known before the tables are complete.
    sections: list[Section] = []
    weights_sections: dict[bytes, int] = {}
    for build in bundle.builds:
        if len(build.routines) != len(bundle.methods):
            raise ValueError(f"the build for {build.target} needs one routine for each method")
        key = digest(build.weights) if len(bundle.builds) > 1 else b""
        if key not in weights_sections:
            weights_sections[key] = len(sections)
            sections.append(Section(b"WGTS", build.weights))
        _add_build(tables, build, len(sections), weights_sections[key])
        sections.append(Section(b"CODE", blob_of(build.image)))
        if build.gpu:  # a runtime that does not know it skips the build, and may take another
            sections.append(Section(b"PTX ", _ptx(build.gpu), required=False))
        if build.packer:
            sections.append(Section(b"PACK", _packer(build.packer), required=False))

    sections.append(Section(b"STAT", _state(bundle.state)))
    for delegate, payload in bundle.regions:
        named = delegate.encode().ljust(records.DELEGATE_NAME_BYTES, b"\0") + payload
        sections.append(Section(b"DLGT", blob_of(named)))
    sections += tables.sections()
    sections.append(Section(b"CALL", _conventions(bundle.builds), required=False))
    sections.append(Section(b"JSON", blob_of(_python_description(bundle)), required=False))
    for name, contents in sorted(bundle.attachments.items()):
        named = name.encode() + b"\0" + contents
        sections.append(Section(b"ATCH", blob_of(named), required=False))
    return join_sections(sections)


class _Tables:
    def __init__(self) -> None:
        self._rows: dict[bytes, list[bytes]] = {tag: [] for tag in records.TABLES}
        self._strings = bytearray()
        self._string_offsets: dict[str, int] = {}

    def count(self, tag: bytes) -> int:
        return len(self._rows[tag])

    def add(self, tag: bytes, **fields: int | str) -> None:
        numbers = {k: self._string(v) if isinstance(v, str) else v for k, v in fields.items()}
        self._rows[tag].append(records.TABLES[tag].pack(**numbers))

    def add_list(self, texts: Iterable[str]) -> int:
        first = self.count(b"LIST")
        for text in texts:
            self.add(b"LIST", text=text)
        return first

    def sections(self) -> list[Section]:
        tables = [Section(tag, blob_of(b"".join(rows))) for tag, rows in self._rows.items()]
        return [*tables, Section(b"STRS", blob_of(bytes(self._strings)))]

    def _string(self, text: str) -> int:
        if text not in self._string_offsets:
            self._string_offsets[text] = len(self._strings)
            self._strings += text.replace("\0", r"\x00").encode(errors="backslashreplace") + b"\0"
        return self._string_offsets[text]


def _add_method(tables: _Tables, method: Method) -> None:
    tables.add(
        b"METH",
        name=method.name,
        first_port=tables.count(b"PORT"),
        input_count=len(method.inputs),
        output_count=len(method.outputs),
    )
    for port in method.inputs + method.outputs:
        tables.add(
            b"PORT",
            name=port.name,
            dtype=port.dtype.value,
            flags=records.PORT_WRITTEN * port.written,
            first_dim=tables.count(b"DIMS"),
            rank=len(port.shape),
        )
        for dim in port.shape:
            tables.add(b"DIMS", lower=dim.lower, upper=dim.upper, name=dim.name, reserved=0)


def _add_build(tables: _Tables, build: Build, code_section: int, weights_section: int) -> None:
    tables.add(
        b"BILD",
        target=build.target,
        architecture=build.architecture,
        flags=records.BUILD_STRICT_MATH * build.strict_math
        | records.BUILD_CUDA * bool(build.gpu)
        | records.BUILD_PACKS * bool(build.packer),
        first_feature=tables.add_list(build.features),
        feature_count=len(build.features),
        code_section=code_section,
        weights_section=weights_section,
        first_routine=tables.count(b"ROUT"),
    )
    for routine in build.routines:
        _add_routine(tables, routine)


def _add_routine(tables: _Tables, routine: Routine) -> None:
    tables.add(
        b"ROUT",
        arena_bytes=routine.arena_bytes,
        scratch_bytes=routine.scratch_bytes,
        live_bytes=routine.live_bytes,
        entry_step=routine.first_step,
        first_layer=tables.count(b"LAYR"),
        layer_count=len(routine.layers),
        first_fault=tables.add_list(routine.faults),
        fault_count=len(routine.faults),
        size_slots=routine.size_slots,
    )
    for layer in routine.layers:
        tables.add(
            b"LAYR",
            flops=layer.flops,
            kernel=layer.kernel,
            operators=" ".join(layer.operators),
            module=layer.module,
            source=layer.source,
        )


def _ptx(gpu: GpuCode) -> Blob:
    if any(b"\0" in module for module in gpu.modules):
        raise ValueError("a PTX module must hold no null byte")
    header = records.PTX.pack(module_count=len(gpu.modules), counter_count=gpu.counter_count)
    return blob_of(b"".join((header, *(module + b"\0" for module in gpu.modules))))


def _packer(packer: Packer) -> Blob:
    releases = (records.RELEASE.pack(**vars(release)) for release in packer.releases)
    return blob_of(b"".join((records.PACKER.pack(**vars(packer)), *releases)))


def _conventions(builds: Iterable[Build]) -> Blob:
    flags = (records.CONVENTION_PORTABLE * build.portable for build in builds)
    return blob_of(b"".join(records.CONVENTION.pack(flags=each) for each in flags))


def _state(state: Blob) -> Blob:
    """Leaves out the zeros at the end, which for an empty cache is all of it."""
    start = records.STATE.size
    stored = [
        (start + offset, array)
        for offset, array in state.pieces
        if array.reshape(-1).view(np.uint8).any()
    ]
    size = max((offset + array.nbytes for offset, array in stored), default=start)
    return Blob(size, (*blob_of(records.STATE.pack(state_bytes=state.size)).pieces, *stored))


def _python_description(bundle: Bundle) -> bytes:
    methods = [
        {
            "parameters": [parameter._asdict() for parameter in method.parameters],
            "result": method.result,
            **({"assignments": method.assignments} if method.assignments else {}),
            **({"reaches": method.reaches} if method.reaches else {}),
            **({"complex": method.complex_ports} if method.complex_ports else {}),
        }
        for method in bundle.methods
    ]
    description = {"producer": bundle.producer, "methods": methods}
    return json.dumps(description, separators=(",", ":")).encode()
