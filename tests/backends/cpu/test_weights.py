"""A file stores each weight once, and each build packs at load what it must."""

import copy
import functools
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import assert_same
from quantise.graphs import Handmade
from quantise.test_kernels import assert_exact, integer_layers
from stages import TARGETS, captured, optimised, runnable
from torch import nn

import castiron
from castiron._backends.cpu import targets
from castiron._backends.cpu.build import generate, link
from castiron._backends.cpu.codegen.weights import WeightStore
from castiron._backends.cuda import build as cuda
from castiron._backends.cuda.target import named
from castiron._format.bundle import Blob, Bundle
from castiron._format.reader import read_bundle
from castiron._ir.quantised import BlockQuantisedLinear
from castiron._reference.tensors import dtype_of
from castiron._runtime.program import describe, from_bundle
from castiron._support.dump import Dump
from castiron._verify.verifier import Verifier


class Layers(nn.Module):
    """Winograd, plain and joined; padded panels; and a product that only AVX2 cuts in slices."""

    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            nn.Conv2d(32, 96, 3, padding=1),
            nn.Conv2d(96, 96, 3, padding=1, groups=16),
            nn.Conv2d(96, 96, 5, padding=2, groups=96),
            nn.Conv2d(96, 70, 1),
        )
        self.deep, self.wide = nn.Linear(3000, 67), nn.Linear(300, 1000)
        self.eval()

    def forward(self, image, long, short):
        return self.images(image), self.deep(long), self.wide(short)


def build_of(graph, target, store):
    code = generate([graph], options := targets.Options(runnable(target)), Dump(), len, store)
    return link(code, options, len)


def bundle_of(method, build, store):
    return Bundle((method,), (replace(build, weights=store.blob),), Blob(0), "tests")


@functools.cache
def built():
    torch.manual_seed(0)
    model, args = Layers(), (torch.rand(1, 32, 16, 16), torch.rand(9, 3000), torch.randn(9, 300))
    capture = captured(model, *args)
    graph, store = optimised(capture), WeightStore()
    builds = [build_of(graph, target, store) for target in TARGETS]
    return model, args, [bundle_of(capture.method("forward"), x, store) for x in builds]


def test_three_targets_store_little_more_than_the_weights():
    model, _, bundles = built()
    best = bundles[0].builds[0]
    assert sum("winograd" in layer.kernel for layer in best.routines[0].layers) == 2
    assert best.weights.size < 1.05 * sum(x.nbytes for x in model.parameters())
    assert best.packer.bytes < bundles[1].builds[0].packer.bytes - model.wide.weight.nbytes / 2


@pytest.mark.parametrize("build", range(len(TARGETS)))
@pytest.mark.parametrize("mmap", [False, True])
def test_each_build_gives_the_answers_and_saves_its_file_whole(build, mmap, tmp_path):
    model, args, bundles = built()
    from_bundle(bundles[build]).save(path := tmp_path / "model.iron")
    program = castiron.load(path, threads=1 + build, mmap=mmap)
    stored = read_bundle(program._loaded.file).builds[0]
    assert stored.packer.releases
    for release in stored.packer.releases:
        assert stored.weights.pieces[0][1][release.offset :][: release.bytes].any() == mmap
    with torch.no_grad():
        want = model(*args)
    assert_same((program := program.clone())(*args), want)
    contents = path.read_bytes()
    path.unlink()
    assert_same(pickle.loads(pickle.dumps(program))(*args), want)
    program.save(path)
    assert path.read_bytes() == contents


@pytest.mark.parametrize("spoil", [lambda x: x[:999], lambda x: x[:999] + bytes(len(x) - 999)])
def test_a_file_that_was_written_into_still_runs_and_is_never_saved_wrong(spoil, tmp_path):
    model, args, bundles = built()
    from_bundle(bundles[0]).save(path := tmp_path / "model.iron")
    program = castiron.load(path)
    path.write_bytes(spoil(path.read_bytes()))
    with torch.no_grad():
        assert_same(program(*args), model(*args))
    with pytest.raises(castiron.LoadError, match="written into after this program was loaded"):
        program.save(tmp_path / "again.iron")
    assert list(tmp_path.iterdir()) == [path]


def test_the_check_holds_a_weight_that_it_packs_only_once(monkeypatch):
    """Otherwise `native`'s second build would add the weights' size to a compile's peak."""
    check, left = Verifier.check, []

    def spy(verifier, program, rebuild):
        build = describe(program).bundle.builds[0]
        left.append(np.count_nonzero(build.weights.pieces[0][1]) / build.weights.size)
        return check(verifier, program, rebuild)

    monkeypatch.setattr(Verifier, "check", spy)
    model, x = nn.Linear(300, 1000).eval(), torch.randn(9, 300)
    program = castiron.compile(model, (x,), target=["x86_64-v4", "x86_64-v3"])
    assert left[0] > 0.9 and left[1] < 0.1
    stored = describe(program).bundle.builds[0].weights
    assert np.count_nonzero(stored.pieces[0][1]) > 0.9 * stored.size


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(256, 256, 31, padding=15, groups=32), (1, 256, 200)),
        (nn.Conv3d(256, 256, 3, padding=1, groups=32), (1, 256, 4, 8, 8)),
        (nn.LSTM(16, 128, bidirectional=True, proj_size=64), (10, 1, 16)),
    ],
    ids=["narrow groups in 1-D", "narrow groups in 3-D", "both directions"],
)
def test_a_layer_that_other_kernels_take_on_a_gpu_is_stored_once(layer, shape):
    graph, store = optimised(captured(layer.eval(), torch.rand(shape))), WeightStore()
    cuda.generate([cuda.legalise(graph)], targets.Options(named("cuda")), Dump(), len, store)
    for target in TARGETS:
        generate([graph], targets.Options(target), Dump(), len, store)
    assert store.blob.size < 1.1 * sum(x.nbytes for x in layer.parameters())


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_a_module_in_halves_is_stored_in_halves(half):
    model, args, _ = built()
    model, args = copy.deepcopy(model).to(half), tuple(x.to(half) for x in args)
    program = castiron.compile(model, args, target=["x86_64-v4", "x86_64-v3"])  # checks both
    stored = describe(program).bundle.builds[0].weights
    assert stored.size < 1.1 * sum(x.nbytes for x in model.parameters())


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("odd", [None, 1 + 2**-20, math.inf])
def test_every_half_is_widened_exactly_and_no_other_number_is_narrowed(half, odd):
    weight = torch.arange(1 << 16).to(torch.int16).view(half).float().nan_to_num(1, 1, 1)
    weight = weight.where(weight.abs() >= 2**-126, 0)[: 250 * 262].view(250, 262)
    weight[0, 0] = odd or 0
    x = torch.eye(262)
    capture = captured(lambda x: F.linear(x, weight), x)
    store = WeightStore(halves=[dtype_of(half)])
    build = build_of(optimised(capture), TARGETS[1], store)
    got = from_bundle(bundle_of(capture.method("forward"), build, store))(x)
    np.testing.assert_array_equal(got, F.linear(x, weight))
    assert (store.blob.size < 0.6 * weight.nbytes) == (odd is None)


def test_a_filter_that_is_cut_into_runs_is_stored_once():
    layer, store = nn.Conv1d(96, 96, 11, padding=5).eval(), WeightStore()
    for length in (70, 20):  # the second stays whole
        graph = optimised(captured(layer, torch.rand(1, 96, length)))
        for target in TARGETS:
            generate([graph], targets.Options(target), Dump(), len, store)
    assert store.blob.size < 1.1 * layer.weight.nbytes


def test_integer_sums_are_exact_from_another_targets_packing():
    g, store = integer_layers(), WeightStore()
    first, second = targets.resolve(["x86_64-v4+vnni", "x86_64-v3"])
    generate([g.graph], targets.Options(first), Dump(), len, store)
    bundle = bundle_of(g.method, build_of(g.graph, second, store), store)
    assert bundle.builds[0].packer
    assert_exact(g, g.run(bundle))


def test_every_target_reads_block_quantised_weights_in_place():
    """So processes share a language model's pages, whichever build they run."""
    g, store = Handmade(), WeightStore()
    for bits in (4, 8):
        weight = torch.randint(-8, 8, (1000, 96), dtype=torch.int8)
        constants = weight, torch.zeros(1000), torch.rand(1000, 3).bfloat16()
        g.layer("", BlockQuantisedLinear(bits), torch.rand(1, 96), *constants, want=None)
    for target in targets.resolve(["x86_64-v4+vnni", "x86_64-v3", "aarch64+dotprod"]):
        assert generate([g.graph], targets.Options(target), Dump(), len, store).packer is None
    assert store.blob.size < 1.25 * 1000 * 96 * (0.5 + 1)
