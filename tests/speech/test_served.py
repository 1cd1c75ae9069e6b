import openai
import pytest
from server.serving import ask, refusal, serving

from castiron._server.endpoints import audio as endpoint
from castiron._server.models import load_model
from speech.files import encoded
from speech.small_models import RATE, sound

AUDIO = encoded(sound(5.3), RATE, "flac", "flac")


@pytest.fixture(scope="module")
def served(whisper):
    with serving({"whisper": load_model(whisper.file, 1)}) as server:
        yield server


def transcribe(served, audio=AUDIO, **options):
    return served.client.audio.transcriptions.create(model="whisper", file=("a", audio), **options)


def test_each_format_has_the_models_transcript(served, whisper):
    want = whisper.ours.transcribe(AUDIO)
    assert transcribe(served).text == want.text
    assert transcribe(served, response_format="text") == f"{want.text}\n"
    assert transcribe(served, response_format="srt") == want.to_srt()
    assert transcribe(served, response_format="vtt") == want.to_vtt()
    got = transcribe(served, response_format="verbose_json", timestamp_granularities=["segment"])
    type(got).model_validate(got.to_dict())
    assert (got.text, got.language, got.duration) == (want.text, want.language, want.duration)
    assert [(x.start, x.end, x.text) for x in got.segments] == [
        (x.start, x.end, x.text) for x in want.segments
    ]
    *deltas, done = transcribe(served, stream=True)
    assert "".join(x.delta for x in deltas) == done.text == want.text


@pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of translations
def test_options_reach_the_model(served, whisper):
    options = {"language": "de", "prompt": "Na", "temperature": 0}
    assert transcribe(served, **options).text == whisper.ours.transcribe(AUDIO, **options).text
    translated = served.client.audio.translations.create(model="whisper", file=AUDIO)
    assert translated.text == whisper.ours.transcribe(AUDIO, task="translate").text


@pytest.mark.parametrize(
    "options",
    [
        {"audio": b""},
        {"audio": b"not a sound", "stream": True},
        {"language": "xx"},
        {"temperature": "nan"},
        {"include": ["logprobs"]},
        {"response_format": "diarized_json"},
        {"response_format": "srt", "stream": True},
        {"timestamp_granularities": ["segment"]},
        {"response_format": "verbose_json", "timestamp_granularities": ["word"]},
    ],
)
def test_what_cannot_be_transcribed_is_refused(served, options):
    with pytest.raises(openai.BadRequestError):
        transcribe(served, **options)


def test_no_file_that_a_request_names_is_opened(served, tmp_path):
    (file := tmp_path / "a.flac").write_bytes(AUDIO)
    for playlist in (f"ffconcat version 1.0\nfile {file}\n", f"#EXTM3U\n#EXTINF:5,\n{file}\n"):
        with pytest.raises(openai.BadRequestError, match="not audio"):
            transcribe(served, playlist.encode())
    form = f'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n{file}\r\n--x--\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    answer = ask(served.port, "/v1/audio/transcriptions", form.encode(), headers)
    assert refusal(answer) == (400, "file must be an upload: the server opens no path or URL")


def test_audio_that_is_too_long_is_refused(served, monkeypatch):
    monkeypatch.setattr(endpoint, "_LONGEST", 5)
    with pytest.raises(openai.BadRequestError, match=r"longer than 5 s\. Send it in parts"):
        transcribe(served)


def test_an_oversized_upload_is_refused(served):
    with pytest.raises(openai.APIStatusError) as refused:
        transcribe(served, bytes(27 << 20))
    assert refused.value.status_code == 413
