"""A YOLO is compiled, loaded as a YOLO again, and compared with itself in PyTorch."""

import copy
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torchvision import transforms
from ultralytics import YOLO
from ultralytics.data.augment import LetterBox

import castiron
from benchmarks.yolo import photograph
from castiron._cli import main
from frontends.ultralytics.yolos import SIZE, assert_same, data_set, metrics, photographs, yolo


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_same_metrics(got, wanted):
    assert wanted["fitness"] > 0.01
    assert got == pytest.approx(wanted, abs=1e-4)


@pytest.fixture(scope="module")
def dynamic():
    model = yolo("detect")
    model.predict(photographs())
    sizes = {"batch": (1, 2), "height": (64, SIZE + 32), "width": (50, SIZE + 40)}
    return model, castiron.compile(model, dynamic_shapes=sizes)


@pytest.mark.parametrize(
    "kind", ["segment", slow("obb"), slow("segment26"), slow("pose26"), slow("obb26")]
)
def test_a_file_of_one_size_predicts_tracks_and_validates(kind):
    model = yolo(kind)
    data = data_set(model, rect=False)
    wanted = metrics(model, data, rect=False)
    loaded = castiron.ultralytics.load(castiron.compile(model))

    assert isinstance(loaded, YOLO)
    assert (loaded.task, loaded.names) == (model.task, model.names)
    assert_same(loaded(photographs()), model(photographs()))
    assert_same(loaded(photographs()[0]), model(photographs()[0], rect=False))
    assert_same_metrics(metrics(loaded, data), wanted)
    frames = [np.roll(photographs()[0], step, axis=1) for step in range(3)]
    assert_same(loaded.track(frames), model.track(frames, rect=False))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["semantic", "depth", "detr"])
def test_other_heads_predict(kind):
    model = yolo(kind)
    loaded = castiron.ultralytics.load(castiron.compile(model))
    assert_same(loaded(photographs()), model(photographs()))


def test_dynamic_sizes_give_rectangles_as_pytorch_does(dynamic):
    model, program = dynamic
    loaded = castiron.ultralytics.load(program)
    for source in (*photographs(), photographs(), 3 * photographs()[:1]):
        assert_same(loaded(source), model(source))
    options = {"imgsz": 128, "classes": [0, 1], "conf": 0.1, "max_det": 7}
    assert_same(loaded(photographs()[0], **options), model(photographs()[0], **options))
    data = data_set(model)
    assert_same_metrics(metrics(loaded, data, batch=3), metrics(model, data, batch=3))
    frames = [np.roll(photographs()[0], step, axis=1) for step in range(3)]
    tracked = loaded.track(frames)
    assert tracked[-1].boxes.is_track
    assert_same(tracked, model.track(frames))


def test_a_rectangle_that_the_file_does_not_take_is_padded_in_full(dynamic):
    model, program = dynamic
    loaded, strip = castiron.ultralytics.load(program), photograph(40, 200)
    assert_same(loaded(strip, conf=0.01), model(strip, conf=0.01, rect=False))
    data = data_set(model, imgsz=128, rect=False)
    wanted = metrics(model, data, imgsz=128, rect=False)
    assert_same_metrics(metrics(loaded, data, imgsz=128), wanted)


def test_a_loaded_model_can_be_copied_fused_and_kept_where_it_is(dynamic):
    model, program = dynamic
    loaded = copy.deepcopy(castiron.ultralytics.load(program).to("cpu").fuse().eval())
    assert loaded.model.program is program
    assert_same(loaded(photographs()), model(photographs()))


def test_what_a_file_cannot_do_is_refused(dynamic):
    loaded = castiron.ultralytics.load(dynamic[1])
    with pytest.raises(castiron.InputError, match="takes float32 and runs on cpu"):
        loaded.half()
    with pytest.raises(castiron.InputError, match=r"64\.\.128 by 64\.\.128 pixels, got 320 by 320"):
        loaded(photographs(), imgsz=320)
    for method in (loaded.train, loaded.export, loaded.save):
        with pytest.raises(castiron.InputError, match="only predict, track and val"):
            method()
    with pytest.raises(castiron.CompileError, match="already exported"):
        castiron.compile(loaded)
    other = castiron.compile(torch.nn.ReLU().eval(), (torch.ones(1),))
    with pytest.raises(castiron.LoadError, match="not compiled from an Ultralytics model"):
        castiron.ultralytics.load(other)


def test_a_photograph_is_letterboxed_as_opencv_does(dynamic):
    model = castiron.vision.ImageModel(dynamic[1])
    for image in (*photographs(), photograph(777, 333), photograph(30, 41)):
        wanted = LetterBox((SIZE, SIZE))(image=image).transpose(2, 0, 1)[None]
        assert np.abs(255 * model.preprocess(image) - wanted).max() < 1.001


def test_a_checkpoint_compiles_from_the_command_line(capsys):
    model = yolo("pose")
    model.ckpt = {"train_args": {"imgsz": SIZE}}
    model.fuse().save("pose.pt")
    cv2.imwrite("photo.png", photographs()[0])
    assert main(["compile", "pose.pt", "--dim", "batch=2", "-o", "pose.iron"]) == 0
    assert_same(
        castiron.ultralytics.load("pose.iron")(photographs()), YOLO("pose.pt")(photographs())
    )

    capsys.readouterr()
    assert main(["inspect", "pose.iron", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["methods"][0]["inputs"][0]["shape"] == [2, 3, SIZE, SIZE]
    assert report["labels"] == list(model.names.values())
    assert report["ultralytics"]["kpt_shape"] == [2, 3]
    assert main(["inspect", "pose.iron"]) == 0
    assert "task pose, stride 32, imgsz 96x96, keypoints [2, 3]" in capsys.readouterr().out
    assert main(["run", "pose.iron", "photo.png"]) == 0
    assert main(["verify", "pose.iron", "pose.pt"]) == 0


def test_a_folder_of_photographs_calibrates():
    model = yolo("detect26")
    data = data_set(model, rect=False)
    options = {"quantize": "int8", "calibration": "data/images", "keep_float": ["model.4.cv2"]}
    loaded = castiron.ultralytics.load(castiron.compile(model, **options))

    with pytest.raises(castiron.InputError, match="needs the model's NMS-free head"):
        loaded(photographs(), nms=False)
    for ours, theirs in zip(loaded(photographs()), model(photographs()), strict=True):
        assert abs(ours.boxes.conf.max() - theirs.boxes.conf.max()) < 0.05
    wanted = metrics(model, data, rect=False)["metrics/mAP50(B)"]
    assert metrics(loaded, data)["metrics/mAP50(B)"] == pytest.approx(wanted, rel=0.25)
    Path("data/images/0.png").write_text("no image")
    with pytest.raises(castiron.CompileError, match=r"0\.png: not an image"):
        castiron.compile(model, **options)


@pytest.mark.slow
def test_the_nms_free_head_is_compiled_where_predict_would_use_it():
    model = yolo("detect26")
    wanted = model(photographs(), nms=False, imgsz=(128, 160))
    before = copy.deepcopy(model.model)
    program = castiron.compile(model, (torch.rand(2, 3, 128, 160),))
    loaded = castiron.ultralytics.load(program)

    assert str(model.model) == str(before)
    assert model.model.model[-1].export is False
    torch.testing.assert_close(model.model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert_same(loaded(photographs()), wanted)
    with pytest.raises(castiron.InputError, match="compiled with agnostic_nms=False"):
        loaded(photographs(), agnostic_nms=True)
    with pytest.warns(UserWarning, match="at most 300 objects"):
        loaded(photographs(), max_det=301)
    data = data_set(model, imgsz=(128, 160), rect=False)
    assert metrics(loaded, data)["fitness"] > 0.01


def test_a_classifier_keeps_its_own_transforms():
    model = yolo("classify")
    steps = [transforms.Resize(SIZE, transforms.InterpolationMode.BICUBIC)]
    steps += [transforms.CenterCrop(SIZE), transforms.ToTensor()]
    normalise = transforms.Normalize(torch.tensor([0.5, 0.4, 0.3]), torch.tensor([0.2, 0.3, 0.4]))
    model.model.transforms = transforms.Compose([*steps, normalise])
    model.ckpt = {"train_args": {"imgsz": SIZE}}
    model.save("classify.pt")
    model, program = YOLO("classify.pt"), castiron.compile("classify.pt")
    loaded, wanted = castiron.ultralytics.load(program), model(photographs())

    assert_same(loaded(photographs()), wanted)
    data = data_set(model)
    assert_same_metrics(metrics(loaded, data), metrics(model, data))
    [(name, score)] = castiron.vision.ImageModel(program).classify(photographs()[0][..., ::-1], 1)
    probabilities = wanted[0].probs
    assert name == model.names[probabilities.top1]
    assert score == pytest.approx(probabilities.top1conf.item(), abs=1e-5)
