"""Packings, and the loops that make them, against plain indexing."""

import numpy as np
import pytest

from castiron._lower.packing import indices, interleave, pack
from castiron._lower.reorder import packed_bytes, reorders


def numbered(*shape, dtype=np.int16):
    return (1 + np.arange(np.prod(shape))).astype(dtype).reshape(shape)


def test_panels_are_padded_with_zeros():
    weight = numbered(5, 3)
    row, column = indices(weight.shape)
    packing = pack(weight, row // 4, column, row % 4)
    assert packing.shape == (2, 3, 4)
    wanted = np.pad(weight, [(0, 3), (0, 0)]).reshape(2, 4, 3).swapaxes(1, 2)
    assert packed_bytes(packing).tobytes() == wanted.tobytes()


def test_a_window_of_channels_is_transformed_across_its_taps():
    weight, matrix = numbered(2, 5, 3, 3, dtype=np.float32), np.arange(36.0).reshape(4, 9)
    output, channel, point = indices((2, 3, 4))
    packing = pack(weight, point, channel, output, first=2, transform=matrix)
    wanted = np.einsum("pt,oct->pco", matrix, weight[:, 2:].reshape(2, 3, 9))
    assert np.array_equal(packed_bytes(packing).view(np.float32), wanted.reshape(-1))


def test_interleaved_packings_take_turns():
    scales, entries = numbered(4, 2, dtype=np.float32), numbered(4, 6, dtype=np.int8)
    (row, group), (_, column) = indices(scales.shape), indices(entries.shape)
    both = [pack(scales, row, group), pack(entries, row, *divmod(column, 3))]
    records = [scales.reshape(8, 1).view(np.int8), entries.reshape(8, 3)]
    assert packed_bytes(interleave(both, 2)).tobytes() == np.hstack(records).tobytes()


def random_packing(weight, dice):
    output, channel, tap = indices(weight.shape)
    groups = dice.choice([n for n in range(1, 9) if len(weight) % n == 0])
    group, place = divmod(output, len(weight) // groups)
    panel, lane = divmod(place, dice.choice([1, 4, 8, 12, 16, 24, 64]))
    word, part = divmod(channel, dice.choice([1, 2, 4]))
    inside = [tap, word] if dice.random() < 0.5 else [word, tap]
    return pack(weight, group, panel, *inside, lane, part)


def visits(start, loops):
    pairs = np.array([start])
    for loop in loops:
        turns = loop.offsets or np.arange(loop.count)[:, None] * (loop.from_pitch, loop.to_pitch)
        pairs = (pairs[:, None] + np.array(turns)).reshape(-1, 2)
    return pairs


@pytest.mark.parametrize("seed", range(4))
def test_reorders_lead_from_any_packing_to_any_other(seed):
    dice = np.random.default_rng(seed)
    for _ in range(40):
        weight = numbered(*dice.integers(1, (100, 12, 5)))
        old, new = (random_packing(weight, dice) for _ in range(2))
        wanted = np.zeros(new.bytes // 2, np.int16)
        wanted[sum(np.ix_(*new.parts[0].offsets)) // 2] = weight
        assert packed_bytes(new).tobytes() == wanted.tobytes()

        nests = reorders(old.parts[0].offsets, new.parts[0].offsets, 2)
        pairs = np.concatenate([visits(nest.start, nest.loops) for nest in nests])
        moved = np.zeros(new.bytes, np.uint8)
        moved[pairs[:, 1]] = packed_bytes(old)[pairs[:, 0]]
        assert len(pairs) == weight.nbytes and moved.tobytes() == wanted.tobytes()
