"""A changed weight is never served stale."""

import gc
import os

import numpy as np
import pytest
import torch
from checking import assert_same, net
from torch import nn
from torchao import quantization as ao

from castiron._torch_compile import write_watch
from castiron._torch_compile.snapshot import Snapshot
from castiron._torch_compile.weights import Weights


def forward(self, x):
    return self.layer(x) * self.gain


def scaled_layer():
    return net(forward, layer=nn.Linear(160, 96), gain=torch.rand(96)).requires_grad_(False)


def run(model):
    x = torch.rand(2, 160)
    assert_same(torch.compile(model, backend="castiron", options={"verify": False})(x), model(x))


def test_each_kind_of_change_is_served(activity, monkeypatch):
    monkeypatch.setattr("castiron._torch_compile.weights._PATIENCE", 1)
    model = scaled_layer()
    array = model.layer.weight.numpy()
    changes = [
        lambda: None,
        lambda: array[50].fill(1),
        lambda: model.layer.bias.data.mul_(9),
        lambda: model.load_state_dict(scaled_layer().state_dict()),
        lambda: setattr(model.layer.weight, "data", torch.rand(96, 160)),
        lambda: setattr(model, "layer", scaled_layer().layer),
        lambda: model.gain.neg_(),
    ]
    for count, change in enumerate(changes, 1):
        change()
        run(model), run(model)
        assert activity.compiles == count
    other = scaled_layer()
    run(other), run(model), run(other)
    assert (activity.compiles, activity.runs) == (len(changes) + 1, 2 * len(changes) + 3)


def test_a_weight_that_keeps_changing_becomes_an_input(activity):
    model = scaled_layer()
    for _ in range(12):
        model.gain.uniform_()
        run(model)
    assert (activity.compiles, activity.runs) == (3, 12)
    assert len(list(activity.modules[-1].parameters())) == 2


@pytest.mark.parametrize("period", [1, 3, 50])
@pytest.mark.parametrize("kind", ["written", "replaced", "kept alive"])
def test_no_pattern_of_changes_compiles_for_ever(period, kind):
    tensors, weights, versions, kept = (
        [torch.zeros(4) for _ in range(20)],
        Weights(range(20)),
        [],
        [],
    )
    for call in range(1500):
        if call % period == 0:
            place = call // period % 20
            kept += [tensors[place]] * (kind == "kept alive")
            tensors[place] = tensors[place].add_(1) if kind == "written" else tensors[place] + 1
        programs = weights.programs_for(tensors)
        if not versions or programs is not versions[-1]:
            versions.append(programs)
    assert len(versions) <= 6


def test_programs_go_with_their_weights():
    tensors, weights = [torch.zeros(4)], Weights([0])
    (programs := weights.programs_for(tensors)).append("a program")
    tensors.clear()
    gc.collect()
    assert not programs


@pytest.fixture(params=["as it is", "without page tracking"])
def system(request, monkeypatch):
    if request.param != "as it is":
        monkeypatch.setattr(write_watch, "_kernel", lambda: None)


def test_a_snapshot_sees_any_byte_however_it_is_written(system, tmp_path):
    whole = torch.zeros(1 << 18, dtype=torch.uint8)
    tensors = [whole[5:-3], whole[70_000:], torch.zeros(3, 9).t()]
    snapshots = [Snapshot(enumerate(tensors)) for _ in range(2)]

    def assert_changed(*labels):
        assert [each.changed() for each in snapshots * 2] == [set(labels)] * 4

    assert_changed()
    for place, labels in [(5, [0]), (30_000, [0]), (99_999, [0, 1]), (-4, [0, 1]), (-1, [1])]:
        whole.numpy()[place] = 1
        assert_changed(*labels)
        whole.numpy()[place] = 0
        assert_changed()
    (path := tmp_path / "bytes").write_bytes(b"x")
    with path.open("rb", buffering=0) as file:
        file.readinto(whole.numpy()[20_000:])
    tensors[2][-1, -1] = -0.0
    assert_changed(0, 2)


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_a_snapshot_follows_a_mapped_file(tmp_path, mode):
    (path := tmp_path / "weights").write_bytes(bytes(1 << 17))
    tensor = torch.from_numpy(np.memmap(path, mode=mode))
    snapshot = Snapshot([(0, tensor)])
    with path.open("r+b") as file:
        file.seek(50_000)
        file.write(b"x")
    assert bool(snapshot.changed()) == bool(tensor.any())
    tensor[60_000] = 1
    assert snapshot.changed()


@pytest.mark.parametrize("is_read", [False, True])
def test_a_snapshot_sees_a_mapped_file_saved_over(tmp_path, is_read):
    (path := tmp_path / "weights").write_bytes(bytes(1 << 17))
    tensor = torch.from_numpy(np.memmap(path, mode="c"))
    snapshots = [Snapshot([(0, tensor)]) for _ in range(2)]
    for byte in (1, 0, 2):
        path.write_bytes(bytes(50_000) + bytes([byte]) + bytes((1 << 17) - 50_001))
        assert not is_read or tensor.sum() == byte
        assert [bool(each.changed()) for each in snapshots] == [byte != 0] * 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_snapshot_sees_writes_in_a_child_process():
    own, shared = torch.zeros(1 << 15), torch.zeros(1 << 15).share_memory_()
    snapshot = Snapshot(enumerate([own, shared]))
    if not (child := os.fork()):
        own.numpy()[9000] = shared.numpy()[9000] = 1
        os._exit(snapshot.changed() != {0, 1})
    assert os.waitpid(child, 0)[1] == 0
    assert snapshot.changed() == {1}


def test_torchaos_weights_are_constants_that_may_change(activity):
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16)).eval()
    ao.quantize_(model[:1], ao.Int8DynamicActivationInt8WeightConfig())
    ao.quantize_(model[2:], ao.IntxWeightOnlyConfig(weight_dtype=torch.int4))
    fast, x = torch.compile(model, backend="castiron"), torch.rand(3, 64)
    for _ in range(2):
        with torch.no_grad():
            assert_same(fast(x), model(x))
        model[0].weight.qdata.numpy()[:9] = 5
    assert (activity.compiles, activity.runs) == (2, 2)
    assert len(activity.modules[0].graph.find_nodes(op="placeholder")) == 1
