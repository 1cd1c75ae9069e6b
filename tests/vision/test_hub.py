"""Image models of timm and transformers, from their folder to a photograph's classes."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import skimage
import timm
import torch
import transformers
from PIL import Image

import castiron
from castiron._cli import main
from castiron._frontends.hub import timm_images, transformers_images

from .small_models import NAMES, save_detr, save_timm, save_vit

CAT = Image.fromarray(skimage.data.chelsea())
PHOTOS = [
    CAT,
    Image.fromarray(skimage.data.astronaut()[:, 90:401]),
    Image.fromarray(skimage.data.coffee()[100:243]),
    CAT.resize((23, 37)),
    CAT.resize((203, 203)),
]


def said(command, capsys, status=0):
    capsys.readouterr()
    assert main(shlex.split(command)) == status
    return "".join(capsys.readouterr())


def refusal(source, *args, **options):
    with pytest.raises(castiron.CompileError) as caught:
        castiron.compile(source, *args, **options)
    return str(caught.value)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    save_vit(folder / "vit")
    castiron.compile(folder / "vit").save(folder / "vit.iron")
    CAT.save(folder / "cat.png")
    PHOTOS[1].save(folder / "tall", "PNG")
    return folder


@pytest.mark.parametrize(
    "config",
    [
        {"interpolation": "bicubic", "mean": (0.48145466, 0.4578275, 0.40821073)},
        {"crop_mode": "squash", "crop_pct": 0.875, "interpolation": "bilinear"},
        {"crop_mode": "border", "crop_pct": 1.0},
        {"input_size": (3, 48, 80), "interpolation": "lanczos"},
        {"crop_pct": 1.15},
        {"channels": 1, "mean": (0.4,), "std": (0.3,)},
    ],
)
def test_preprocessing_is_timms(config, tmp_path):
    model = save_timm(tmp_path, **config)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    ours = timm_images.load(str(tmp_path)).preprocessing
    for photo in PHOTOS:
        theirs = transform(photo.convert("L") if "channels" in config else photo)
        np.testing.assert_allclose(ours(photo), theirs[None], atol=2e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 96}, "crop_pct": 0.875}),
        ("Levit", {"size": {"shortest_edge": 70}, "crop_size": 70}),
        ("DeiT", {"size": 45, "crop_size": 38}),
        ("Bit", {"size": {"shortest_edge": 51}, "crop_size": {"height": 32, "width": 48}}),
        ("EfficientNet", {"size": 40, "rescale_offset": True}),
        ("MobileViT", {"size": {"shortest_edge": 72}, "crop_size": 64}),
        ("Detr", {"size": {"shortest_edge": 80, "longest_edge": 133}}),
        ("ViT", {"size": {"height": 24, "width": 40}, "do_rescale": False, "do_normalize": False}),
    ],
)
def test_preprocessing_is_transformers(name, settings, tmp_path):
    save_vit(tmp_path)
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    ours = transformers_images.load(str(tmp_path)).preprocessing
    for photo in PHOTOS:
        theirs = processor(photo, return_tensors="np").pixel_values
        np.testing.assert_allclose(ours(photo), theirs, rtol=1e-5, atol=2e-5)


def test_classes_are_those_of_a_pipeline(vit):
    processor = transformers.ViTImageProcessorPil.from_pretrained(vit / "vit")
    pipeline = transformers.pipeline(
        "image-classification", str(vit / "vit"), image_processor=processor
    )
    model = castiron.vision.load(vit / "vit.iron", threads=1)
    assert model.labels == tuple(NAMES)
    for photo in PHOTOS:
        expected = [(x["label"], pytest.approx(x["score"], abs=1e-5)) for x in pipeline(photo)]
        assert model.classify(photo) == expected
        assert NAMES[model(photo)["logits"].argmax()] == expected[0][0]
    with pytest.raises(castiron.InputError, match="top must be"):
        model.classify(CAT, top=0)


def test_commands_take_images(vit, monkeypatch, capsys):
    monkeypatch.chdir(vit)
    model = castiron.vision.load("vit.iron")
    name, probability = model.classify("cat.png")[0]
    lines = said("run vit.iron cat.png", capsys).splitlines()
    assert len(lines) == 5 and lines[0].split() == [f"{probability:.1%}", name]
    both = said("run vit.iron cat.png tall", capsys)
    assert both.startswith(f"cat.png:\n  {lines[0]}") and "\ntall:\n" in both and "\x1b" not in both
    assert said("run vit.iron cat.png -o y.npy", capsys) == ""
    np.testing.assert_array_equal(np.load("y.npy"), model("cat.png")["logits"])
    np.save("x.npy", model.preprocess("cat.png"))
    assert lines[0] in said("run vit.iron x.npy", capsys)

    assert "median" in said("bench vit.iron cat.png --seconds 0", capsys)
    assert "One call takes" in said("profile vit.iron cat.png --seconds 0", capsys)
    assert "same as PyTorch's" in said("verify vit.iron hf:vit cat.png", capsys)
    assert "give the model too" in said("verify vit.iron cat.png", capsys, 1)
    assert "not an image" in said("run vit.iron vit/config.json", capsys, 1)
    assert "preprocessing: resize to 32x32 (bilinear), RGB" in said("inspect vit.iron", capsys)
    assert json.loads(said("inspect vit.iron --json", capsys))["labels"] == NAMES


def test_running_a_photograph_imports_no_torch(vit):
    code = (
        "import sys; from castiron._cli import main; "
        "sys.modules.update(torch=None, transformers=None, timm=None); "
        "sys.exit(main(['run', 'vit.iron', 'cat.png']))"
    )
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"PYTHONPATH": paths}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=vit, env=environment)
    assert printed.count(b"%") == 5


def test_verify_tells_other_weights(vit, tmp_path):
    save_vit(tmp_path, hidden_act="relu")
    with pytest.raises(castiron.VerifyError):
        castiron.verify(castiron.load(vit / "vit.iron"), tmp_path)


@pytest.mark.slow
def test_a_folder_of_photographs_calibrates_a_batch(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    model = save_timm("model")
    for place, photo in enumerate(PHOTOS):
        Path(f"photos/{place % 2}").mkdir(parents=True, exist_ok=True)
        photo.save(f"photos/{place % 2}/{place}.JPG")
    for stray in ("labels.csv", ".DS_Store", "0/._0.JPG"):
        Path("photos", stray).write_text("stray")
    Path("photos/1/up").symlink_to("..")
    assert "only the batch can be" in said("compile model --dim height=64 -o m.iron", capsys, 1)
    assert "sizes from 1 to" in said("compile model --dim batch=0 -o m.iron", capsys, 1)
    command = "compile model --dim batch=2..3 --quantize int8 --calibration photos -o m.iron"
    said(command, capsys)
    assert "not images: photos/labels.csv." in caplog.text
    program, photo = castiron.vision.load("m.iron"), "photos/0/0.JPG"
    assert "[batch=2..3, 3, 48, 48]" in said("inspect m.iron", capsys)
    expected = model(torch.from_numpy(program.preprocess(photo))).softmax(1)[0].tolist()
    assert dict(program.classify(photo, 7)) == pytest.approx(
        dict(zip(NAMES, expected, strict=True)), abs=0.03
    )
    Path("photos/1/z.png").write_text("stray")
    assert "sample 6 for forward: photos/1/z.png: not an image" in said(command, capsys, 1)


@pytest.mark.slow
def test_a_detector_takes_photographs_of_any_shape(tmp_path):
    model = save_detr(tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    program = castiron.vision.ImageModel(
        castiron.compile(tmp_path, None, {"output_attentions": False})
    )
    assert program.labels == tuple(NAMES)
    for photo in (*PHOTOS, CAT.resize((900, 90))):
        expected, found = model(**processor(photo, return_tensors="pt")), program(photo)
        for name in ("logits", "pred_boxes"):
            np.testing.assert_allclose(found[name], expected[name].detach(), atol=2e-5)
    with pytest.raises(castiron.InputError, match="not a classifier"):
        program.classify(CAT)


def test_what_cannot_be_restated_is_left_out(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    save_vit("backbone", "ViTModel")
    processor = transformers.PerceiverImageProcessorPil(size=32)  # it crops, and then resizes
    processor.save_pretrained("backbone")
    said("compile backbone -o m.iron", capsys)
    assert "cannot restate its PerceiverImageProcessor" in caplog.text
    CAT.save("cat.jpg")
    assert "holds no preprocessing" in said("run m.iron cat.jpg", capsys, 1)
    assert "labels" not in said("inspect m.iron", capsys)
    assert "does not know its preprocessing" in refusal(
        "backbone", quantize="int8", calibration="."
    )
    os.remove("backbone/preprocessor_config.json")
    loaded = transformers_images.load("backbone")
    assert loaded.shape == (1, 3, 32, 32) and "no image processor" in loaded.why_not


@pytest.mark.parametrize(
    ("kind", "architecture", "what"),
    [
        ("bert", "BertForMaskedLM", "a text encoder"),
        ("gpt2", "GPT2ForSequenceClassification", "a text classifier"),
        ("whisper", "WhisperForAudioClassification", "for speech or audio"),
        ("wav2vec2", "Wav2Vec2ForPreTraining", "for speech or audio"),
        ("musicgen", "MusicgenForConditionalGeneration", "for making sound"),
        ("clip", "CLIPModel", "for images and text"),
        ("videomae", "VideoMAEForVideoClassification", "for video"),
    ],
)
def test_other_kinds_are_named_before_their_weights_are_read(kind, architecture, what, tmp_path):
    transformers.AutoConfig.for_model(kind, architectures=[architecture]).save_pretrained(tmp_path)
    message = refusal(tmp_path)
    assert f"is {what}" in message and f"transformers.{architecture}.from_pretrained" in message


def test_a_models_own_code_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "comes with code of its own" in refusal(tmp_path)


def test_missing_weights_are_refused(tmp_path):
    save_vit(tmp_path, "ViTModel")
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("ViTModel", "ViTForImageClassification"))
    assert "lack classifier.bias" in refusal(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "microsoft/resnet-50"])
def test_a_trained_model_knows_a_cat(name):
    ((label, _),) = castiron.vision.ImageModel(castiron.compile(f"hf:{name}")).classify(CAT, 1)
    assert "cat" in label
