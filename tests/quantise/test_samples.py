"""Calibration data as people have it: loaders, datasets, labels, and any batch size."""

import weakref
from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import castiron
from castiron._driver import calibration, sources
from castiron._frontends.torch import size_coverage

X, LABELS = torch.arange(7 * 6.0).reshape(7, 2, 3), torch.arange(7)
PAIRS = TensorDataset(X, LABELS)


class One(nn.Module):
    def forward(self, x):
        return x


class Two(nn.Module):
    def forward(self, ids, mask, flag=True):
        return ids * mask


class Nested(nn.Module):
    def forward(self, x, more):
        return x + more["a"] - more["b"]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = iter(samples)

    def __iter__(self):
        return self.samples


class Exporting(Exception):
    pass


@pytest.fixture
def read(monkeypatch):
    """The calls that a compile makes of the data, by the reader that it has before the export."""

    def export(*_, **__):
        raise Exporting

    def check(job, request):
        jobs.append(job)
        calibration.check_calibration(job, request)

    def calls(data, *example, model=None, **options):
        model = (model or One()).eval()
        with pytest.raises(Exporting):
            castiron.compile(model, example, quantize="int8", calibration=data, **options)
        reader = calibration._from_example(jobs[-1].request, None)
        calls.notes, data = reader.notes, jobs[-1].recipe.calibration
        return reader.calls(data, data.samples(reader.method, []))

    jobs = []
    monkeypatch.setattr(sources, "capture_model", export)
    monkeypatch.setattr(sources, "check_calibration", check)
    return calls


def forms(size):
    loader = DataLoader(PAIRS, size)
    yield from (loader, list(loader), iter(loader), DataLoader(X, size), PAIRS)
    yield DataLoader(Stream(zip(X, LABELS, strict=True)), size)
    yield DataLoader(PAIRS, size, sampler=iter(range(7)))
    yield DataLoader([{"label": 1, "path": "a.jpg", "image": x} for x in X], size)
    yield DataLoader([(3, x, {"area": 1.0}) for x in X], size)
    yield DataLoader([(x, x[:1].long()) for x in X], size)
    yield [(x.numpy(), "cat") for x in X]


@pytest.mark.parametrize("batch", [1, 2, 4, 16])
@pytest.mark.parametrize("size", [1, 3, 7])
def test_every_row_is_read_in_order(read, batch, size):
    for data in forms(size):
        calls = [x for (x,) in read(data, torch.ones(batch, 2, 3))]
        assert [x.shape for x in calls] == [(batch, 2, 3)] * -(-7 // batch)
        rows = torch.cat(calls)
        assert torch.equal(rows[:7], X) and all((row == X).all(2).all(1).any() for row in rows)


def test_a_file_keeps_its_last_rows(read, tmp_path):
    np.savez(tmp_path / "data.npz", x=X)
    rows = torch.cat([x for (x,) in read(tmp_path / "data.npz", X[:4])])
    assert torch.equal(rows, X[[0, 1, 2, 3, 4, 5, 6, 4]])


def test_a_model_with_no_batch_axis_takes_each_row(read):
    assert torch.equal(torch.stack([x for (x,) in read(DataLoader(PAIRS, 2), X[0])]), X)


def test_dynamic_sizes_take_what_fits_as_it_is(read):
    sizes = {0: Dim("batch", min=2, max=4), 1: Dim("length", max=9)}
    data = [UserDict(labels=LABELS[:n], mask=torch.ones(n, t), ids=torch.ones(n, t).long())
            for n, t in ((3, 5), (9, 7), (1, 4))]  # fmt: skip
    example = torch.ones(2, 3).long(), torch.ones(2, 3), True
    calls = list(read(data, *example, model=Two(), dynamic_shapes=(sizes, sizes, None)))
    assert [ids.shape for ids, _ in calls] == [(3, 5), (4, 7), (4, 7), (2, 7), (2, 4)]
    assert all(not ids.is_floating_point() and mask.shape == ids.shape for ids, mask in calls)


def test_names_decide_before_order(read):
    x, a, b = X[:1], X[1:2], X[2:3]
    data = [(x, {"b": b, "a": a}), (x, {"b": b, "a": a}, LABELS[:1])]
    for call in read(data, x, {"a": a, "b": b}, model=Nested()):
        assert torch.equal(torch.cat(call), X[:3])
    ((ids, mask),) = read([({"mask": b, "ids": a}, x)], x, x, model=Two())
    assert ids.equal(a) and mask.equal(b)


def test_a_guess_is_told(read):
    rows = [x for (x,) in read(DataLoader(TensorDataset(X, -X), 3), X[:1])]
    assert torch.equal(torch.cat(rows), X) and "later values fit too" in read.notes[0]
    rows = [x for (x,) in read([{"mask": X.long(), "image": X}], X[:1])]
    assert torch.equal(torch.cat(rows), X) and "'image', which alone fits" in read.notes[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: [(X, X)], "more than one of them could be 'x'"),
        (lambda: DataLoader(PAIRS, 3, collate_fn=lambda x: list(zip(*x, strict=True))), "more"),
        (lambda: DataLoader([{"noisy": x, "clean": x} for x in X]), r"it has \['noisy', 'clean'\]"),
        (lambda: DataLoader(TensorDataset(X.byte(), X)), "needs float32, and got uint8"),
        (lambda: DataLoader(TensorDataset(X.mT, X), 2), r"needs shape \[1, 2, 3\], and got \[2, 3"),
        (lambda: DataLoader(X[:, 0], 2), r"needs shape \[1, 2, 3\], and got \[2, 3\]"),
        (lambda: TensorDataset(torch.cat([X, X[:1] / 0])), "sample 8 for forward: 'x' holds a NaN"),
        (lambda: iter([(X[:, :1],)]), "sample 1 for forward: 'x' needs shape"),
        (lambda: [()], "it has 0 values"),
        (lambda: DataLoader(PAIRS, 8, drop_last=True), "empty. Give the DataLoader drop_last"),
        (lambda: iter(()), "is empty"),
        (lambda: {"x": X}, "is one dict"),
        (lambda: 3, "is one int"),
    ],
)
def test_bad_data_is_refused_before_the_export(read, data, message):
    with pytest.raises(castiron.CompileError, match=message):
        read(data(), X[:1])


def test_bad_data_is_refused_before_an_exported_programs_graph_is_read(tmp_path, monkeypatch):
    def capture(*_, **__):
        raise Exporting

    monkeypatch.setattr(size_coverage, "capture", capture)
    monkeypatch.setattr(sources, "capture", capture)
    sizes = {0: Dim("batch", max=4), 1: 2 * Dim("pairs", min=1, max=3)}
    exported = torch.export.export(
        Two(),
        (X[:2].repeat(1, 2, 1), -X[:2].repeat(1, 2, 1), True),
        dynamic_shapes=(sizes, sizes, None),
    )
    torch.export.save(exported, path := tmp_path / "two.pt2")
    good, bad = [(X[:1], X[:1]), (X, X)], [(X, X), (X, X[..., :2])]
    for source, wrap in ((path, list), (exported, list), ({"a": exported}, lambda x: {"a": x})):
        with pytest.raises(Exporting):
            castiron.compile(source, quantize="int8", calibration=wrap(good))
        with pytest.raises(castiron.CompileError, match=r"sample 2 for \w+: '\w+' needs shape"):
            castiron.compile(source, quantize="int8", calibration=wrap(bad))


def test_a_loader_gives_the_file_that_its_rows_give(caplog):
    model, images = nn.Conv2d(3, 8, 3).eval(), torch.rand(12, 3, 8, 8) ** 3
    alive = []

    def once():
        for batch in images.split(3):
            assert sum(each() is not None for each in alive) <= 2
            alive.append(weakref.ref(batch := batch.clone()))
            yield batch, "label"

    def compiled(data):
        program = castiron.compile(model, (images[:2],), quantize="int8", calibration=data)
        return bytes(program._loaded.file)

    expected = compiled([(x,) for x in images.split(2)])
    assert compiled(DataLoader(TensorDataset(images, torch.arange(12)), 5)) == expected
    assert "regrouped" not in caplog.text
    assert compiled(once()) == expected and "regrouped" in caplog.text
