import numpy as np
import pytest
import transformers
from server.serving import serving

import castiron
from speech.files import encoded
from speech.small_models import RATE, save_ctc, sound


def both(folder, *kind, **settings):
    model, extractor, tokenizer = save_ctc(folder, *kind, **settings)
    parts = {"model": model, "feature_extractor": extractor, "tokenizer": tokenizer}
    theirs = transformers.pipeline("automatic-speech-recognition", **parts)
    return castiron.speech.SpeechModel(castiron.compile(folder)), theirs


@pytest.fixture(scope="module")
def wav2vec2(tmp_path_factory):
    return both(tmp_path_factory.mktemp("ctc"))


def check(ours, theirs, seconds):
    samples = sound(seconds) + np.float32(0.05)
    got = ours.transcribe(samples, sampling_rate=RATE)
    want = theirs(samples, chunk_length_s=30, return_timestamps="word")
    assert got.text == want["text"]
    words = [word for segment in got.segments for word in segment.words]
    assert [x.text for x in words] == [x["text"] for x in want["chunks"]]
    assert np.allclose([x[:2] for x in words], [x["timestamp"] for x in want["chunks"]])
    return got


@pytest.mark.parametrize("seconds", [0.1, 3.33, 30, 30.01, 77.7])
def test_words_and_times_are_those_of_the_pipeline(wav2vec2, seconds):
    got = check(*wav2vec2, seconds)
    assert " ".join(x.text for x in got.segments).split() == got.text.split()
    assert len(got.segments) >= seconds // 30


def test_the_shortest_audio_and_silence(wav2vec2):
    ours, theirs = wav2vec2
    assert ours.transcribe(np.zeros(0), sampling_rate=RATE).text == ""
    for count, padded in ((1, RATE // 10), (RATE, RATE)):
        want = theirs(np.zeros(padded, np.float32))["text"]
        assert ours.transcribe(np.zeros(count), sampling_rate=RATE).text == want


@pytest.mark.parametrize(
    "option", [{"task": "translate"}, {"prompt": "A"}, {"temperature": 0.5}, {"max_tokens": 9}]
)
def test_the_options_of_whisper_are_refused(wav2vec2, option):
    with pytest.raises(castiron.InputError, match=f"takes no {next(iter(option))}"):
        wav2vec2[0].transcribe(b"", **option)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hubert", "wavlm", "data2vec-audio", "wav2vec2-conformer"])
def test_other_architectures(tmp_path, kind):
    assert check(*both(tmp_path, kind), 41).text


def test_the_server_gives_the_times_of_words(wav2vec2):
    want = wav2vec2[0].transcribe(audio := encoded(sound(9), RATE))
    with serving({"ctc": wav2vec2[0]}) as server:
        create = server.client.audio.transcriptions.create
        options = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
        got = create(model="ctc", file=audio, **options)
        *deltas, done = create(model="ctc", file=audio, stream=True)
    words = [word for segment in want.segments for word in segment.words]
    assert words and [(x.start, x.end, x.word) for x in got.words] == words
    assert "".join(x.delta for x in deltas).split(" ") == want.text.split()
    assert done.text == want.text
