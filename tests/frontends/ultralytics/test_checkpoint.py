"""Checkpoints, as releases of Ultralytics have written them."""

import pickle
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from torchvision.models.feature_extraction import DualGraphModule
from ultralytics.cfg import get_cfg
from ultralytics.nn import tasks
from ultralytics.nn.distill_model import FeatureHook
from ultralytics.nn.modules import Conv

import castiron
from benchmarks.seeding import picture
from castiron._frontends.ultralytics.network import open_network
from frontends.ultralytics.yolos import yolo


class Custom(torch.nn.Identity):
    pass


class Built:
    """Its pickle calls a constructor."""

    def __reduce__(self):
        return tasks.DetectionModel, ({"activation": "open('evaluated', 'w')"},)


def rewrite(path, *replacements):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in members.items():
            for old, new in replacements if name.endswith("data.pkl") else ():
                assert old in contents
                contents = contents.replace(old, new)
            archive.writestr(name, contents)


def test_an_old_training_checkpoint_gives_its_average():
    network = yolo("pose").model
    del network.task
    network.model[-1].detect = tasks.Detect.forward
    network.args = get_cfg()
    network.criterion = tasks.v8DetectionLoss(network)
    network.model[2].register_forward_hook(FeatureHook({}, 2))
    saved = {
        "model": yolo("detect").model,
        "ema": network.half(),
        "best_fitness": np.float64(0.5),
        "optimizer": torch.optim.SGD(network.parameters()).state_dict(),
        "train_args": {"imgsz": np.int64(100), "project": PureWindowsPath("C:/runs")},
        "train_results": {"maps": np.ones(3)},
    }
    torch.save(saved, "last.pt")
    rewrite(
        "last.pt",
        (b"ultralytics.nn.modules.conv\n", b"ultralytics.nn.modules\n"),
        (b"ultralytics.utils\n", b"ultralytics.yolo.utils\n"),
    )
    read, metadata = open_network("last.pt")

    assert (metadata.task, metadata.imgsz, metadata.kpt_shape) == ("pose", (128, 128), (2, 3))
    images = picture((1, 3, 64, 96))
    torch.testing.assert_close(read(images), network.float()(images)[0], rtol=1e-4, atol=1e-4)


def test_a_class_outside_the_list_is_refused_by_name():
    model = yolo("detect")
    model.model.model[0].act = Custom()
    model.save("custom.pt")
    with pytest.raises(castiron.CompileError, match=r"test_checkpoint\.Custom.*YOLO\(path\)"):
        castiron.compile("custom.pt")


def test_no_constructor_runs():
    torch.save({"model": yolo("detect").model, "extra": Built()}, "built.pt")
    with torch.serialization.safe_globals([tasks.DetectionModel]):
        open_network("built.pt")
        assert tasks.DetectionModel in torch.serialization.get_safe_globals()
    assert not Path("evaluated").exists()


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda x: x.add_module('quote"', torch.nn.ReLU()), "attribute called 'quote\"'"),
        (lambda x: vars(x).update(__deepcopy__=torch.nn.ReLU()), "called '__deepcopy__'"),
        (lambda x: vars(x).update(_apply=torch.nn.ReLU()), "replaces the _apply of a Conv"),
        (lambda x: x.register_forward_hook(torch.nn.ReLU()), "replaces the _forward_hooks"),
        (lambda x: vars(x).update(graph=DualGraphModule), "needs torchvision.*DualGraphModule"),
    ],
)
def test_a_layer_holds_only_data_and_layers(change, problem):
    change(layer := Conv(3, 4))
    torch.save({"model": layer}, "odd.pt")
    with pytest.raises(castiron.CompileError, match=problem):
        castiron.compile("odd.pt")


def test_bad_checkpoints_are_refused():
    network = yolo("detect").model
    torch.save({"teacher": network}, "nameless.pt")
    torch.save({"model": network, "modelopt": {"state": 1}}, "qat.pt")
    torch.save({"model": network}, "protocol.pt", pickle_protocol=pickle.HIGHEST_PROTOCOL)
    torch.save({"model": Built()}, "hollow.pt")
    torch.save({"model": network}, "flipped.pt")
    weights = network.model[1].conv.weight.detach().numpy().tobytes()
    Path("flipped.pt").write_bytes(Path("flipped.pt").read_bytes().replace(weights, weights[::-1]))
    problems = {
        "nameless.pt": "has no model under",
        "qat.pt": "trained with quantisation",
        "protocol.pt": "restricted unpickler cannot read",
        "hollow.pt": "cannot be set up",
        "flipped.pt": "is damaged",
    }
    for name, problem in problems.items():
        with pytest.raises(castiron.CompileError, match=problem):
            castiron.compile(name)
