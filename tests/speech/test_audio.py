import io
import tracemalloc
import wave

import numpy as np
import pytest
import torch

from castiron import InputError
from castiron.speech._audio import read_audio
from speech.files import encoded
from speech.small_models import RATE, sound

SOUND = sound(1)


def decibels(got, want=SOUND):
    return 10 * np.log10(np.sum(want**2) / max(np.sum((got - want) ** 2), 1e-30))


@pytest.mark.parametrize(
    ("rate", "container", "codec", "least"),
    [
        (8000, "wav", "pcm_u8", 30),
        (8000, "wav", "pcm_mulaw", 30),
        (11025, "wav", "pcm_s16le", 60),
        (16000, "wav", "pcm_f64le", 120),
        (22050, "aiff", "pcm_s16be", 60),
        (44100, "wav", "pcm_s24le", 60),
        (48000, "wav", "pcm_f32le", 60),
        (96000, "flac", "flac", 60),
        (44100, "mp3", "libmp3lame", 15),
        (48000, "ogg", "libopus", 15),
        (48000, "webm", "libopus", 15),
        (32000, "mp4", "aac", 15),
    ],
)
def test_any_rate_and_format_gives_the_same_sound(rate, container, codec, least):
    samples = sound(1, rate=rate)
    for channels in (samples, np.outer([1.5, 0.5], samples)):
        got = read_audio(encoded(channels, rate, container, codec), RATE)
        assert got.dtype == np.float32
        assert RATE <= len(got) <= 1.04 * RATE  # a lossy codec fills its last frame
        assert decibels(got[:RATE]) > least


def test_what_lies_above_the_new_rate_is_filtered_out():
    whistle = np.sin(2 * np.pi * 12000 * np.arange(48000) / 48000)
    assert np.abs(read_audio(whistle, RATE, 48000)[100:-100]).max() < 1e-3


def test_every_way_to_give_audio_agrees(tmp_path):
    data = encoded(np.tile(SOUND, (6, 1)), RATE)
    (path := tmp_path / "named: wrongly.mp3").write_bytes(data)
    want, moved = read_audio(data, RATE), io.BytesIO(b"skip" + data)
    moved.seek(4)
    with path.open("rb") as file:
        for audio in (path, str(path), bytearray(data), file, moved):
            assert np.array_equal(read_audio(audio, RATE), want)
    whole = np.round(want * 32768).astype(np.int16)
    for array in (whole, np.stack([whole] * 2), np.stack([want] * 2, 1), torch.tensor(want)[None]):
        assert np.array_equal(read_audio(array, RATE, RATE), want)


@pytest.mark.parametrize(("container", "codec"), [("wav", "pcm_s24le"), ("flac", "flac")])
def test_a_file_that_is_cut_off_gives_its_start(container, codec):
    data = encoded(SOUND, RATE, container, codec)
    got = read_audio(data[: len(data) * 4 // 5 + 1], RATE)
    assert 0.3 * RATE < len(got) < RATE
    assert decibels(got, SOUND[: len(got)]) > 60


def test_a_recording_is_held_only_once():
    data = encoded(np.zeros(60 * RATE), RATE)
    tracemalloc.start()
    try:
        size, (_, peak) = read_audio(data, RATE).nbytes, tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size <= peak < 1.5 * size


def test_a_recording_may_have_no_samples():
    with wave.open(file := io.BytesIO(), "wb") as output:
        output.setparams((2, 2, 44100, 0, "NONE", ""))
    assert read_audio(file.getvalue(), RATE).shape == (0,)
    assert read_audio(np.zeros((0, 2)), RATE, 8000).shape == (0,)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(encoded(SOUND, RATE))
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(InputError, match="not audio in a known format"):
        read_audio("list.ffconcat", RATE)


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (b"", None, "is empty"),
        (b"Not a sound at all.\n" * 50, None, "not audio in a known format"),
        (encoded(SOUND, RATE)[:30], None, "is damaged"),
        (encoded(SOUND, RATE), RATE, "a file says its own"),
        (encoded(np.zeros(8000 * 61), 8000, "flac", "flac"), None, "longer than 60 s"),
        (encoded(SOUND, 1), None, "sampling rate of 1 Hz"),
        ("no such file.wav", None, "no such file.wav: No such file"),
        (io.StringIO("text"), None, "binary mode"),
        (7, None, "must be a path"),
        (SOUND, None, "needs its sampling_rate"),
        (np.array([0, np.nan]), RATE, "NaN"),
        (np.arange(9), RATE, "got int64"),
        (np.zeros((2, 2, 9)), RATE, "an axis for time"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_audio_is_refused(audio, rate, message):
    with pytest.raises(InputError, match=message):
        read_audio(audio, RATE, rate, max_seconds=60)
