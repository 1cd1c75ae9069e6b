"""Every family of kernels against PyTorch, at each vector width and at 1 to 5 threads."""

import kernel_families as families
import pytest
import torch
from checking import check, layers
from random_layers import check_cases
from stages import TARGETS, planned
from steering import cramped, force_scheme, pair_small_slices

from castiron._backends.cpu.kernels.winograd_schemes import SCHEMES


@pytest.fixture
def targets(monkeypatch):
    force_scheme(monkeypatch, None)
    return cramped(monkeypatch, TARGETS)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_direct_convolution(rank, targets):
    check_cases(families.random_direct(rank), targets)


def test_few_channels_odd_padding_and_run_time_weights(targets):
    check_cases(families.special_direct(), targets)


def test_depthwise_convolution(targets):
    check_cases(families.depthwise(), targets)


def test_narrow_groups(targets):
    for target in targets:
        check_cases(families.narrow_groups(target.lanes), [target])


def test_narrow_groups_keep_a_nan_to_themselves():
    layer = torch.nn.Conv2d(24, 24, 3, padding=1, groups=6).eval()
    x = torch.randn(1, 24, 6, 9)
    x[0, 5, 2, 3], x[0, 18, 0, 8] = torch.nan, torch.inf
    assert any("grouped" in step.kernel for step in layers(check(layer, x)))


def test_stems(targets):
    check_cases(families.stems(), targets)


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda x: f"{x.points} points, stride {x.stride}")
@pytest.mark.parametrize("widths", ["one", pytest.param("others", marks=pytest.mark.slow)])
def test_winograd(scheme, widths, targets, monkeypatch):
    """The schemes share their code, and between them the quick runs have every width."""
    force_scheme(monkeypatch, scheme)
    own = targets[SCHEMES.index(scheme) % len(targets)]
    chosen = [target for target in targets if (target is own) == (widths == "one")]
    check_cases(families.winograd(scheme.stride) + families.other_taps(scheme), chosen)


@pytest.mark.parametrize("place", range(3))
def test_winograd_along_the_depth(place, targets, monkeypatch):
    force_scheme(monkeypatch, SCHEMES[place])
    pair_small_slices(monkeypatch)
    check_cases(families.slice_pairs(SCHEMES[place].stride), [targets[place % len(targets)]])


def test_pixels_that_a_window_reads_are_whole_vectors(monkeypatch):
    force_scheme(monkeypatch, None)
    model = torch.nn.Sequential(torch.nn.Conv2d(5, 13, 1), torch.nn.Conv2d(13, 6, 3)).eval()
    x = torch.randn(1, 5, 9, 11)
    steps = planned(model, x).steps
    windows = [step.work.parameters["window"] for step in steps if "direct" in step.layer.kernel]
    assert [window["x"]["pitch"] for window in windows] == [16]
    check(model, x)


def test_matrix_products(targets):
    check_cases(families.matrices(), targets)


def test_transposed_convolution(targets):
    check_cases(families.transposed_convolutions(), targets)


def test_recurrent_layers(targets):
    """The widest vectors. The slow runs under the sanitizers have every width."""
    check_cases(families.recurrent_layers(), [max(targets, key=lambda target: target.lanes)])
