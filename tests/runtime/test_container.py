"""The file: what is written is read back, and anything else is refused with its reason."""

import dataclasses
import os
import tracemalloc

import numpy as np
import pytest

import castiron
from castiron._format import records
from castiron._format.bundle import Blob, Packer, Release
from castiron._format.reader import read_bundle
from castiron._format.sections import Section, blob_of, join_sections, pack_header, split_sections
from castiron._format.writer import write_bundle
from castiron._runtime.instance import check_file
from castiron._runtime.program import describe, from_bundle, run_ports

from . import sample


def flat(blob):
    data = bytearray(blob.size)
    for offset, array in blob.pieces:
        data[offset : offset + array.nbytes] = array.tobytes()
    return bytes(data)


def load_bytes(tmp_path, data):
    (tmp_path / "model.iron").write_bytes(data)
    return castiron.load(tmp_path / "model.iron", threads=1)


def sample_sections():
    return split_sections(write_bundle(sample.bundle()))


def with_section(tag, data):
    """The sample file with one section replaced, and checksums that agree with that."""
    replaced = [
        Section(tag, blob_of(data), s.required) if s.tag == tag else s for s in sample_sections()
    ]
    return join_sections(replaced)


def with_field(tag, field, value):
    [table] = [flat(each.contents) for each in sample_sections() if each.tag == tag]
    record = records.TABLES[tag]
    fields = vars(record.unpack_first(memoryview(table))) | {field: value}
    return with_section(tag, record.pack(**fields) + table[record.size :])


def with_builds(*changes):
    bundle = sample.bundle()
    builds = tuple(dataclasses.replace(bundle.builds[0], **each) for each in changes)
    return dataclasses.replace(bundle, builds=builds)


def test_a_bundle_is_read_back_and_written_to_the_same_bytes():
    bundle = sample.bundle(strict_math=True, features=("avx", "fma"))
    file = write_bundle(bundle)
    read = read_bundle(file)
    assert (read.methods, read.producer) == (bundle.methods, bundle.producer)
    assert flat(read.state) == flat(bundle.state)
    [got], [wanted] = read.builds, bundle.builds
    assert flat(got.weights) == flat(wanted.weights)
    assert dataclasses.replace(got, weights=None) == dataclasses.replace(wanted, weights=None)
    assert write_bundle(read) == file


def test_weights_are_stored_once_for_each_blob():
    bundle = with_builds({"target": "a"}, {"target": "b"}, {"weights": Blob(64)})
    file = write_bundle(bundle)
    assert [each.tag for each in split_sections(file)].count(b"WGTS") == 2
    first, second, third = read_bundle(file).builds
    assert first.weights is second.weights
    assert flat(third.weights) == bytes(64)


def test_large_weights_go_straight_into_the_file(tmp_path):
    weights = np.arange(4_000_001, dtype=np.float32)
    bundle = sample.bundle(weights=Blob(weights.nbytes, ((0, weights),)))
    tracemalloc.start()  # sees NumPy's and Python's buffers, but not the file's own mapping
    from_bundle(bundle).save(tmp_path / "large.iron")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weights.nbytes / 8
    y = castiron.load(tmp_path / "large.iron")(sample.X)
    np.testing.assert_array_equal(y, sample.X * weights[:16] + weights[16:32])


def test_state_that_is_zero_takes_no_room():
    cache = np.zeros(1 << 20, np.float32)
    bundle = dataclasses.replace(sample.bundle(), state=Blob(cache.nbytes, ((0, cache),)))
    assert len(write_bundle(bundle)) < 10_000
    assert read_bundle(write_bundle(bundle)).state.size == cache.nbytes


def test_a_piece_outside_its_blob_is_not_written():
    with pytest.raises(ValueError, match="64 bytes at 8 lie outside a blob of 64"):
        write_bundle(sample.bundle(weights=Blob(64, ((8, sample.SCALE),))))


def test_every_truncation_is_refused(path):
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(castiron.LoadError, match="truncated" if size else "empty"):
            castiron.load(path)


def test_every_flipped_byte_is_refused(path):
    with open(path, "r+b", buffering=0) as file:
        for at, byte in enumerate(path.read_bytes()):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << at % 8]), at)
            with pytest.raises(castiron.LoadError, match="damaged" if at >= 8 else r"not a \.iron"):
                castiron.load(path)
            os.pwrite(file.fileno(), bytes([byte]), at)
    np.testing.assert_array_equal(castiron.load(path)(sample.X), sample.AFFINE_OF_X)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_large_file_is_read_whole_and_checked_throughout(large_path, threads):
    whole = large_path.read_bytes()
    with open(large_path, "r+b", buffering=0) as file:
        for at in (50, (2 << 20) - 1, 2 << 20, len(whole) // 2, len(whole) - 1):
            os.pwrite(file.fileno(), bytes([whole[at] ^ 1]), at)
            with pytest.raises(castiron.LoadError, match="damaged"):
                castiron.load(large_path, threads)
            os.pwrite(file.fileno(), whole[at : at + 1], at)
    castiron.load(large_path, threads).save(large_path)
    assert large_path.read_bytes() == whole


def test_bytes_after_the_end_are_refused(path, tmp_path):
    with pytest.raises(castiron.LoadError, match=r"damaged: it has \d+ bytes, not"):
        load_bytes(tmp_path, path.read_bytes() + b"\0")


def test_what_cannot_be_read_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reasons = {"gone": "No such file", ".": "a directory", "pipe": "not a regular file"}
    for name, reason in reasons.items():
        with pytest.raises(castiron.LoadError, match=reason) as caught:
            castiron.load(tmp_path / name)
        assert str(caught.value).startswith(f"{tmp_path / name}: cannot read the file")


def test_a_path_cannot_hide_the_reason_or_end_early(path):
    with pytest.raises(castiron.LoadError, match="No such file"):
        castiron.load(path.parent / ("folder/" * 300))
    with pytest.raises(castiron.LoadError, match="null character"):
        castiron.load(f"{path}\0.txt")


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"x", r"not a \.iron file$"), (b"PK\3\4" + bytes(99), "zip archive.*castiron compile")],
)
def test_a_foreign_file_is_refused(tmp_path, data, reason):
    with pytest.raises(castiron.LoadError, match=reason):
        load_bytes(tmp_path, data)


def test_a_newer_version_is_refused(tmp_path):
    header = pack_header(version=2, section_count=0, file_bytes=0, directory_hash=0)
    with pytest.raises(castiron.LoadError, match="needs a newer castiron: its format is version 2"):
        load_bytes(tmp_path, header)


def test_an_unknown_section_is_refused_only_if_required(tmp_path):
    extra = Section(b"XTRA", blob_of(b"later"), required=False)
    file = join_sections([*sample_sections(), extra])
    program = load_bytes(tmp_path, file)
    np.testing.assert_array_equal(program(sample.X), sample.AFFINE_OF_X)
    program.save(tmp_path / "again.iron")
    assert (tmp_path / "again.iron").read_bytes() == file

    required = dataclasses.replace(extra, required=True)
    with pytest.raises(castiron.LoadError, match=r"needs a newer castiron.*XTRA"):
        load_bytes(tmp_path, join_sections([*sample_sections(), required]))


@pytest.mark.parametrize(
    ("tag", "field"), [(b"PORT", "dtype"), (b"PORT", "flags"), (b"BILD", "flags")]
)
def test_an_unknown_type_or_flag_is_newer(tmp_path, tag, field):
    with pytest.raises(castiron.LoadError, match="needs a newer castiron"):
        load_bytes(tmp_path, with_field(tag, field, 64))


@pytest.mark.parametrize("tag", records.TABLES)
def test_offsets_are_checked_even_under_a_good_checksum(tag):
    record = records.TABLES[tag]
    plain_numbers = {"dtype", "flags", "upper", "reserved", "flops", "entry_step", "size_slots"}
    fields = set(vars(record.unpack_first(memoryview(bytes(record.size))))) - plain_numbers
    for field in fields - {"live_bytes"}:
        too_large = 2**64 - 1 if field.endswith("_bytes") else 2**32 - 1
        with pytest.raises(castiron.LoadError, match=r"damaged: its \w+ are not valid"):
            check_file(with_field(tag, field, too_large))


@pytest.mark.parametrize(
    "packer",
    [
        Packer(2**63, 0, 0),
        Packer(64, 0, 0, (Release(0, 0, 2**20),)),
        Packer(64, 0, 0, (Release(0, 2**64 - 1, 2),)),
    ],
)
def test_a_packer_is_checked_too(packer):
    file = write_bundle(sample.bundle(packer=packer))
    assert read_bundle(file).builds[0].packer == packer
    with pytest.raises(castiron.LoadError, match="damaged: its packing steps"):
        check_file(file)
    with pytest.raises(castiron.LoadError, match="damaged: its packing steps"):
        check_file(with_field(b"BILD", "flags", records.BUILD_PACKS))


def test_each_section_is_needed_and_checked(tmp_path):
    sections = sample_sections()
    for lost in (each for each in sections if each.tag not in (b"ATCH", b"CALL")):
        renamed = Section(b"XTRA", lost.contents, required=False)
        with pytest.raises(castiron.LoadError, match=r"model\.iron: the file is damaged"):
            load_bytes(tmp_path, join_sections([renamed if s is lost else s for s in sections]))
        if lost.tag != b"WGTS":
            with pytest.raises(castiron.LoadError, match="damaged"):
                load_bytes(tmp_path, with_section(lost.tag, b""))


def test_the_first_build_that_fits_is_run():
    doubled = Blob(128, ((0, 2 * sample.SCALE),))
    bundle = with_builds(
        {"target": "other", "architecture": "wasm32"},
        {"target": "future", "features": ("avx1024",)},
        {"target": "fits", "weights": doubled},
        {"target": "also fits"},
    )
    program = from_bundle(bundle)
    assert describe(program).target == "fits"
    np.testing.assert_array_equal(program(sample.X), sample.X * 2 * sample.SCALE)


def test_a_file_for_another_cpu_can_be_saved_but_not_run(tmp_path):
    bundle = with_builds(
        {"target": "web", "architecture": "wasm32"},
        {"target": "future", "features": ("avx1024", "sve9")},
    )
    reason = f"target web is for wasm32, not {sample.MACHINE}; target future needs avx1024, sve9;"
    program = from_bundle(bundle).clone()
    program.save(tmp_path / "foreign.iron")
    assert describe(program).target == "web"
    assert (tmp_path / "foreign.iron").read_bytes() == write_bundle(bundle)
    with pytest.raises(castiron.LoadError, match=reason):
        program(sample.X)
    with pytest.raises(castiron.LoadError, match=reason):
        run_ports(program, [sample.X])
    with pytest.raises(castiron.LoadError, match=reason):
        castiron.load(tmp_path / "foreign.iron")


def test_an_unsound_bundle_gives_no_program():
    with pytest.raises(castiron.LoadError, match="its builds are not valid"):
        from_bundle(sample.bundle(image=b""))


def test_an_arena_that_cannot_be_had_is_a_load_error(tmp_path):
    with pytest.raises(castiron.LoadError, match=r"cannot allocate \d+ bytes for the arena"):
        load_bytes(tmp_path, with_field(b"ROUT", "arena_bytes", 2**48))
