import copy
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import castiron
from castiron._cli import main
from castiron._format.reader import read_bundle
from castiron._runtime.program import describe, from_bundle
from castiron.speech import Segment, SpeechModel, Transcript
from castiron.speech._contents import read_contents
from speech.files import encoded
from speech.small_models import ID, LANGUAGES, RATE, WINDOW, sound


def check(whisper, samples, ours=None, config=None, **options):
    """That the tokens, times and text are those of transformers."""
    got = (ours or whisper.ours).transcribe(samples, sampling_rate=RATE, **options)
    padding = {"truncation": False, "padding": "longest"} if len(samples) > WINDOW else {}
    features = whisper.extractor(samples, sampling_rate=RATE, return_tensors="pt", **padding)
    if prompt := options.pop("prompt", None):
        options["prompt_ids"] = torch.tensor(
            whisper.tokenizer.encode(f"<|startofprev|> {prompt}").ids
        )
    options["return_timestamps"] = options.pop("timestamps", None)
    model = copy.copy(whisper.model)
    model.generation_config = config or model.generation_config
    (want,) = model.generate(features.input_features, return_segments=True, **options)["segments"]
    assert [list(x.tokens) for x in got.segments] == [x["tokens"].tolist() for x in want]
    for own, other in zip(got.segments, want, strict=True):
        start, end = float(other["start"]), float(other["end"])
        if 0 <= start <= end <= got.duration and own.tokens[0] > ID["nospeech"]:
            assert (own.start, own.end) == pytest.approx((start, end))
    words = [token for x in want for token in x["tokens"].tolist() if token < 256]
    assert got.text == whisper.tokenizer.decode(words).strip()
    return got


@pytest.mark.parametrize("seconds", [0.01, 2.005, 2.02, 5.3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"timestamps": True, "language": "German"},
        {"task": "translate", "prompt": "Iron.", "repetition_penalty": 1.5},
        {"condition_on_prev_tokens": True, "prompt": "Iron.", "language": "fr"},
    ],
)
def test_greedy_text_is_that_of_transformers(whisper, seconds, options):
    assert check(whisper, sound(seconds, seed=len(options)), **options).segments


def test_only_weights_that_lose_nothing_are_halved(whisper):
    layers = [layer for routine in describe(whisper.program).routines for layer in routine.layers]
    halved = {layer.module for layer in layers if "float16" in layer.kernel}
    assert "model.decoder.layers.0.fc1" in halved
    assert all(module.startswith("model.decoder.") for module in halved)


def test_silence_is_heard_as_in_transformers(whisper):
    check(whisper, np.zeros(RATE, np.float32))
    check(whisper, np.r_[1e-5 * sound(3), sound(1)])  # the loud end drowns the first window


def test_the_language_is_detected(whisper):
    for seed in range(4):
        samples = sound(2, seed)
        features = whisper.extractor(samples, sampling_rate=RATE, return_tensors="pt")
        found = whisper.ours.stream(samples, sampling_rate=RATE).language
        assert ID[found] == whisper.model.detect_language(features.input_features)
    assert whisper.ours.languages == tuple(sorted(LANGUAGES))


def test_an_english_only_model(whisper):
    bundle, config = read_bundle(whisper.program._loaded.file), whisper.model.generation_config
    changes = {"is_multilingual": False, "forced_decoder_ids": [[1, ID["notimestamps"]]]}
    config, contents = copy.deepcopy(config), read_contents(bundle.attachments)
    config.update(**changes)
    for name in ("lang_to_id", "task_to_id"):
        delattr(config, name)
        del contents.protocol[name]
    contents.protocol.update(changes)
    ours = SpeechModel(from_bundle(replace(bundle, attachments=contents.attachments())))
    for seconds in (1, 3):
        got = check(whisper, sound(seconds), ours, config)
        assert ours.transcribe(sound(seconds), sampling_rate=RATE, language="en") == got
    with pytest.raises(castiron.InputError, match=r"no language 'de'. It has en$"):
        ours.transcribe(b"", language="de")


def test_thresholds_skip_a_window_or_try_it_again(whisper):
    samples = sound(7)
    plain = whisper.ours.transcribe(samples, sampling_rate=RATE).segments
    middle = float(np.mean([x.no_speech_prob for x in plain]))
    kept = check(whisper, samples, temperature=0.0, no_speech_threshold=middle, logprob_threshold=0)
    assert kept.segments and kept.segments != plain
    middle = float(np.mean([x.avg_logprob for x in plain]))
    options = {"temperature": (0, 0.8), "logprob_threshold": middle, "seed": 1}
    first, again = (whisper.ours.transcribe(samples, sampling_rate=RATE, **options) for _ in "ab")
    assert first == again
    assert any(x.temperature == 0.8 for x in first.segments)
    assert all(x.avg_logprob >= middle for x in first.segments if x.temperature == 0)


def test_streams_that_take_turns_do_not_mix(whisper):
    sounds = [sound(5, seed) for seed in (1, 2)]
    alone = [whisper.ours.transcribe(x, sampling_rate=RATE) for x in sounds]
    streams = [whisper.ours.stream(x, sampling_rate=RATE) for x in sounds]
    list(zip(*streams, strict=False))
    assert [stream.transcript() for stream in streams] == alone
    assert alone[0].text != alone[1].text


def test_no_samples_give_no_text(whisper):
    assert whisper.ours.transcribe(np.zeros(0), sampling_rate=8000) == Transcript("", None, 0, ())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "klingon"}, "no language 'klingon'. It has de, en, fr"),
        ({"task": "sing"}, "must be transcribe or translate"),
        ({"prompt": "<|1.00|>"}, "special token"),
        ({"prompt": "\udc80"}, "not valid UTF-8"),
        ({"temperature": -1}, "temperature must be"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"logprob_threshold": "low"}, "must be None or a number"),
        ({"beams": 2}, "no setting 'beams'.* condition_on_prev_tokens, encoder_no_repeat"),
        ({"num_beams": 5}, "with one beam"),
        ({"return_timestamps": "word"}, "only a CTC model gives the times of words"),
        ({"condition_on_prev_tokens": "no"}, "must be true or false"),
    ],
)
def test_bad_options_are_refused_before_the_audio_is_read(whisper, options, message):
    with pytest.raises(castiron.InputError, match=message):
        whisper.ours.stream("no such file", **options)


def test_subtitles_keep_text_as_text():
    segments = (Segment(0, 1, " ", ()), Segment(59.9996, 3723.5, " a <b>\n\n---> c", ()))
    transcript = Transcript("", None, 4000, segments)
    assert transcript.to_srt() == "1\n00:01:00,000 --> 01:02:03,500\na <b> -> c\n\n"
    assert transcript.to_vtt() == "WEBVTT\n\n00:01:00.000 --> 01:02:03.500\na &lt;b&gt; -&gt; c\n\n"


def test_the_command(whisper, tmp_path, capsys):
    (audio := tmp_path / "a.flac").write_bytes(encoded(sound(3, rate=44100), 44100, "flac", "flac"))
    command, want = ["transcribe", whisper.file, str(audio)], whisper.ours.transcribe(audio)
    assert main([*command, "-o", str(tmp_path / "a.srt")]) == 0
    assert (tmp_path / "a.srt").read_bytes() == want.to_srt().encode()
    assert main([*command, "--timestamps"]) == 0
    assert capsys.readouterr().out.count("\n") == len(want.segments)
    assert main(["transcribe", whisper.file, whisper.file]) == 1
    assert "not audio in a known format" in capsys.readouterr().err
    for wrong in (["generate", whisper.file, "--prompt", "Hi"], ["run", *command[1:]]):
        assert main(wrong) == 1
        assert "castiron transcribe" in capsys.readouterr().err

    without = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None"
    script = f"{without}; from castiron._cli import main; sys.exit(main())"
    piped = [sys.executable, "-c", script, *command[:2], "-", "--format", "json"]
    result = subprocess.run(piped, input=audio.read_bytes(), capture_output=True, check=True)
    assert json.loads(result.stdout)["text"] == want.text


def test_what_cannot_be_compiled_says_why(whisper, tmp_path):
    with pytest.raises(castiron.CompileError, match="takes no context"):
        castiron.compile(whisper.folder, context=64)
    whisper.model.save_pretrained(tmp_path)
    with pytest.raises(castiron.CompileError, match="has no feature extractor"):
        castiron.compile(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    with pytest.raises(castiron.CompileError, match="does not give windows of log-mel features"):
        castiron.compile(tmp_path)


@pytest.mark.slow
def test_a_quantised_model_keeps_its_front_end_exact(whisper):
    program = castiron.compile(whisper.folder, quantize="int8-dynamic")
    inputs = (sound(2.015), np.array(200), np.array(-10, np.float32))
    got, want = (x.method("features")(*inputs)[0] for x in (program, whisper.program))
    assert np.array_equal(got, want)
    assert SpeechModel(program).transcribe(sound(3), sampling_rate=RATE).segments
