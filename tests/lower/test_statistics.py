"""Norms, sums and deviations are as near to float64's answers as eager's, whatever the data."""

import copy

import pytest
import torch
import torch.nn.functional as F
from checking import Function, check, eager
from torch import nn, randn
from torch.export import Dim

import castiron
from castiron._runtime.program import poison


def _with(x, place, value):
    x.view(-1)[place] = value
    return x


DATA = {
    "plain": randn,
    "pressure": lambda shape: 101325 + randn(shape),
    "few bits": lambda shape: 1e7 + randn(shape),
    "zeros": torch.zeros,
    "constant": lambda shape: torch.full(shape, 0.3),
    "large constant": lambda shape: torch.full(shape, -101325.7),
    "one step off": lambda shape: _with(torch.full(shape, 1000.0), 5, 1000.0001),
    "outlier first": lambda shape: _with(randn(shape), 0, 1e8),
    "hole first": lambda shape: _with(101325 + randn(shape), 0, 0),
    "1e18": lambda shape: 1e18 * randn(shape),
    "1e30": lambda shape: 1e30 * randn(shape),
    "1e-15": lambda shape: 1e-15 * randn(shape),
    "NaN": lambda shape: _with(randn(shape), 7, torch.nan),
    "infinity": lambda shape: _with(randn(shape), 7, torch.inf),
    "infinity first": lambda shape: _with(randn(shape), 0, -torch.inf),
}


def statistics(x):
    space = tuple(range(2, x.ndim))
    return {
        "group norm": F.group_norm(x, 2),
        "instance norm": F.instance_norm(x),
        "layer norm": F.layer_norm(x, x.shape[-1:]),
        "long layer norm": F.layer_norm(x, x.shape[1:]),
        "RMS norm": F.rms_norm(x, x.shape[2:], eps=1e-6),
        "batch norm": F.batch_norm(x, None, None, training=True),
        "by hand": (x - x.mean()) / (x.std() + 1e-5),
        "centred": x - x.mean(space, keepdim=True),
        "std": x.std(space),
        "std of channels": x.std(1, correction=0),
        "var_mean": torch.stack(torch.var_mean(x, (0, -1)), -1)[..., 0],
        "std_mean": torch.std_mean(x, -2)[0],
        "sum": x.sum(space),
        "running sum": x.flatten(2).cumsum(2),
        "length": torch.linalg.vector_norm(x, dim=space),
        "cosine": F.cosine_similarity(x.flatten(2), x.flatten(2).flip(1), 2),
        "global pool": F.adaptive_avg_pool2d(x, 1),
        "adaptive pool": F.adaptive_avg_pool2d(x, (2, 3)),
    }


def distance(got, exact):
    """The worst error, where `got` and `exact` are both finite."""
    return (got.double() - exact).nan_to_num(0, 0, 0).abs().max()


def faults(program, model, x):
    poison(program)
    ours, theirs = program(x), eager(model, x)
    exact = eager(copy.deepcopy(model).double(), x.double())
    for name, want in exact.items():
        finite, as_eager = want.float().isfinite(), theirs[name].isfinite()
        if ((ours[name].isfinite() != finite) & (as_eager == finite)).any():
            yield f"{name} differs in NaN or infinity"
        rounding = 5e-7 * want.nan_to_num(0, 0, 0).abs().max() + 1e-37
        found, allowed = (distance(each[name], want) for each in (ours, theirs))
        if found > 2 * allowed + rounding and (as_eager == finite).all():
            yield f"{name} is off by {found:.1e}, and eager by {allowed:.1e}"


def assert_as_good_as_eager(program, model, shape, kinds=DATA):
    found = [f"{kind}: {x}" for kind in kinds for x in faults(program, model, DATA[kind](shape))]
    assert not found, "\n".join(found)


def test_planes():
    model, shape = Function(statistics), (2, 6, 131, 77)
    assert_as_good_as_eager(castiron.compile(model, (randn(shape),), verify=False), model, shape)


def test_channels_innermost():
    model = Function(lambda x: statistics(x.permute(0, 3, 1, 2).contiguous()))
    shape = (1, 67, 50, 20)
    assert_as_good_as_eager(castiron.compile(model, (randn(shape),), verify=False), model, shape)


def test_dynamic_sizes():
    model = Function(statistics)
    sizes = {2: Dim.DYNAMIC(min=4, max=200), 3: Dim.DYNAMIC(min=4, max=200)}
    program = castiron.compile(
        model, (randn(2, 4, 9, 11),), dynamic_shapes=((sizes,),), verify=False
    )
    for shape in [(2, 4, 5, 7), (2, 4, 150, 101)]:
        assert_as_good_as_eager(program, model, shape)


def test_millions_of_elements_at_any_thread_count(tmp_path):
    def whole(x):
        return {"norm": F.group_norm(x, 1), "std": x.std(), "centred": x - x.mean()}

    model, shape = Function(whole), (1, 1, 3_000_001)
    program = castiron.compile(model, (randn(shape),), verify=False)
    assert_as_good_as_eager(program, model, shape, ["pressure", "constant", "hole first"])
    program.save(tmp_path / "model.iron")
    x = DATA["pressure"](shape)
    one, three = (castiron.load(tmp_path / "model.iron", threads=n)(x) for n in (1, 3))
    assert all(torch.equal(one[name], three[name]) for name in one)


def test_constant_data_has_its_own_mean_and_no_deviation():
    def flat(x):
        return x - x.mean((2, 3), keepdim=True), x.std(), F.group_norm(x, 1), F.layer_norm(x, [99])

    program = check(flat, randn(1, 3, 101, 99))
    for value in (0.1, 1 / 3, 101325.7, -7e20):
        assert not any(y.any() for y in program(torch.full((1, 3, 101, 99), value)))


def test_deviation_of_values_whose_squares_vanish():
    program, x = check(lambda x: x.std(1), randn(3, 50)), 1e-30 * randn(3, 50)
    torch.testing.assert_close(program(x), x.std(1), rtol=1e-6, atol=0)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_deviation_of_too_few_elements():
    program = check(lambda x: (x[x > 0].std(), x[:1].var(), x[0].std(correction=0)), randn(40))
    assert program(-torch.ones(40))[0].isnan()


def test_a_constant_example_is_not_refused():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.InstanceNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 1)
    )
    castiron.compile(model.eval(), (torch.ones(1, 3, 32, 32),))


def test_batch_norm_with_a_large_running_mean():
    pairs = {
        "alone": [nn.BatchNorm2d(4, momentum=1)],
        "folded": [nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8, momentum=1)],
        "folded into a window": [nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8, momentum=1)],
    }
    model, shape = nn.ModuleDict({k: nn.Sequential(*v) for k, v in pairs.items()}), (1, 4, 20, 20)
    for branch in model.values():
        branch(DATA["pressure"](shape))

    class Branches(nn.ModuleDict):
        def forward(self, x):
            return {name: branch(x) for name, branch in self.items()}

    model = Branches(model).eval()
    program = castiron.compile(model, (randn(shape),), verify=False)
    assert_as_good_as_eager(program, model, shape, ["pressure"])
