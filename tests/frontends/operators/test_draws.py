"""Random draws: their distributions, their order, and the seed."""

import math
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, net
from torch import distributions, nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim

import castiron
from castiron._cli import main
from castiron._reference.draws import SameDraws, _split_mix
from castiron._reference.torch_private import RELEASE
from castiron._runtime.program import describe

COUNT = 20_000
WEIGHTS = torch.tensor([0.1, 0.0, 2.0, 0.7, 0.2])

# Each takes COUNT halves, and gives as many independent samples.
SAMPLERS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand float64": lambda x: torch.rand_like(x, dtype=torch.float64),
    "rand bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn(x.shape),
    "randn strided": lambda x: torch.randn_like(x.view(100, -1).T).T.view(-1),
    "randn float64": lambda x: torch.randn_like(x.double()),
    "rand complex": lambda x: torch.rand_like(x * 1j).imag,
    "randn complex": lambda x: torch.randn(x.shape, dtype=torch.complex64).abs(),
    "normal_ complex": lambda x: (x * 1j).normal_(1, 2).imag,
    "uniform_ complex": lambda x: (x * 1j).uniform_(1, 2).imag,
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "randperm": lambda x: torch.randperm(COUNT) - torch.arange(COUNT),
    "random_": lambda x: torch.empty_like(x, dtype=torch.uint8).random_(),
    "normal": lambda x: torch.normal(x, x * 3),
    "normal of numbers": lambda x: torch.normal(2.0, 0.5, x.shape),
    "normal_ in a view": lambda x: (y := x.repeat(2), y[::2].normal_(1, 2))[0][::2],
    "uniform_": lambda x: torch.empty_like(x).uniform_(-2, 5),
    "bernoulli": lambda x: torch.bernoulli(x * 0.6),
    "exponential_": lambda x: torch.empty_like(x).exponential_(3),
    "geometric_": lambda x: torch.empty_like(x).geometric_(0.2),
    "log_normal_": lambda x: torch.empty_like(x).log_normal_(0.5, 0.3),
    "cauchy_": lambda x: torch.empty_like(x).cauchy_(1, 2),
    "multinomial": lambda x: torch.multinomial(WEIGHTS * x[0], COUNT, True),
    "multinomial's second": lambda x: torch.multinomial(WEIGHTS * x[:, None], 2)[:, 1],
    "gumbel_softmax": lambda x: F.gumbel_softmax(WEIGHTS * x[:, None], 0.7)[:, 2],
    "dropout": lambda x: F.dropout(x, 0.3, training=True),
    "dropout1d": lambda x: F.dropout1d(x.view(4, -1, 1).expand(-1, -1, 3), 0.3).sum(2).view(-1),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(
        *[x.view(-1, 1, 1, 1).expand(-1, 1, 2, 1)] * 3, dropout_p=0.25, is_causal=True
    )[:, 0, 1, 0],
    "Normal": lambda x: distributions.Normal(x, x).sample(),
    "Laplace": lambda x: distributions.Laplace(x, x).rsample(),
    "Categorical": lambda x: distributions.Categorical(logits=WEIGHTS * x[:, None]).sample(),
}


def distance(ours, theirs):
    """The two-sample Kolmogorov-Smirnov statistic, in units of its spread."""
    ours, theirs = (np.sort(x.double().numpy().round(5)) for x in (ours, theirs))
    both = np.concatenate([ours, theirs])
    gaps = np.searchsorted(ours, both, "right") - np.searchsorted(theirs, both, "right")
    return np.abs(gaps).max() / math.sqrt(2 * len(ours))


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423 - 2**64]
    assert _split_mix(torch.tensor(1234567), torch.arange(3)).tolist() == published


def test_draws_have_pytorchs_distributions_and_are_those_of_the_check():
    model = Function(lambda x: {name: sampler(x) for name, sampler in SAMPLERS.items()})
    x = torch.full((COUNT,), 0.5)
    program = castiron.compile(model, (x,), verify=False)
    program.seed(5)
    torch.manual_seed(0)
    first, second, theirs = program(x), program(x), model(x)
    assert [name for name in SAMPLERS if distance(first[name], theirs[name]) > 2.2] == []
    assert first["rand bfloat16"].max() < 1
    assert (first["randperm"] + torch.arange(COUNT)).sort().values.equal(torch.arange(COUNT))
    rows = [x[name].double() for x in (first, second) for name in ("rand", "randn", "uniform_")]
    correlations = torch.corrcoef(torch.stack([*rows, rows[0].roll(1)])).fill_diagonal_(0)
    assert correlations.abs().max() < 4 / math.sqrt(COUNT)
    with SameDraws(1, seed=5):
        assert_same(second, model(x))


def noisy():
    def forward(self, x):
        self.total += 1
        torch.rand([])  # it is ignored, and counts all the same
        return self.layer(x + torch.randn_like(x)) - torch.randn(x.shape), self.total.clone()

    return net(forward, layer=nn.Conv2d(8, 8, 1), total=torch.zeros(()))


def test_the_seed_is_state(tmp_path):
    model, x = noisy(), torch.zeros(2, 8, 48, 48)
    program = castiron.compile(model, (x,), dynamic_shapes=({0: Dim("n", min=1, max=3)},))
    castiron.verify(program, model, (x[:1] + 1,))
    first, second = program(x)[0], program(x)[0]
    assert not first.equal(second)
    program.seed(2**64 - 1)
    other, total = program(x)
    assert total == 3 and not other.equal(first)
    program.seed(0)
    assert program(x)[0].equal(first) and program(x)[0].equal(second)

    program.save(path := tmp_path / "noisy.iron")
    program.seed(7)
    np.save(tmp_path / "x.npy", x)
    assert not main(
        ["run", *map(str, [path, tmp_path / "x.npy", "--seed", 7, "-o", tmp_path / "y.npz"])]
    )
    assert np.array_equal(next(iter(np.load(tmp_path / "y.npz").values())), program(x)[0])
    copies = [program.clone(), pickle.loads(pickle.dumps(program))]
    program.reset()
    for each in (program, *copies, castiron.load(path, threads=1), castiron.load(path, threads=3)):
        assert each(x)[0].equal(first)
    for seed in (-1, 2**64, 0.5, None):
        with pytest.raises(castiron.InputError, match="seed must be an integer"):
            program.seed(seed)


@pytest.mark.skipif(RELEASE < (2, 14), reason="PyTorch's own scan draws in another order")
def test_draws_in_branches_and_loops_follow_pytorchs_order():
    def forward(x, turns):
        y = torch.cond(
            x.sum() > 0, lambda x: x + torch.rand(3) - torch.rand(3), torch.randn_like, (x,)
        )
        _, z = torch.while_loop(
            lambda i, _: i + torch.rand([]) < turns,
            lambda i, z: (i + 1, z * 0.5 + torch.randn_like(z)),
            (torch.zeros(()), y),
        )
        carried, rows = scan(lambda c, row: (c + torch.rand(3), c * row), y, x)
        return y, z, carried, rows, map_rows(lambda row: row + torch.rand(3), x), torch.rand(2)

    model, x = Function(forward), torch.ones(2, 3)
    program = castiron.compile(model, (x, torch.tensor(3.0)), verify=False)
    traced = torch.export.export(model, (x, torch.tensor(3.0))).module()
    for call, arguments in enumerate([(x, torch.tensor(5.0)), (-x, torch.tensor(0.0))]):
        with SameDraws(call):
            want = traced(*arguments)
        assert_same(program(*arguments), want)


def test_methods_share_one_stream():
    x = torch.zeros(5)
    draws = {"a": torch.rand_like, "b": torch.rand_like, "plain": torch.neg}
    program = castiron.compile(
        {k: torch.export.export(Function(f), (x,)) for k, f in draws.items()}
    )
    first, _, second = program(x), program.method("plain")(x), program.method("b")(x)
    program.reset()
    assert program.method("b")(x).equal(first) and program(x).equal(second)
    assert not first.equal(second)


def test_a_draw_that_no_result_needs_leaves_no_state():
    model = Function(lambda x: {"y": (torch.rand([]), x * 2)[1], "noise": torch.randn(3)})
    program = castiron.compile(model, (torch.ones(3),), outputs=["y"])
    program.seed(1)
    assert describe(program).bundle.state.size == 0


def test_parameters_that_pytorch_rejects_are_errors():
    def forward(weights, chances, scale):
        normal = distributions.Normal(0.0, scale, validate_args=True)
        return torch.multinomial(weights, 1), torch.bernoulli(chances), normal.sample()

    good = [torch.full((3,), 0.5)] * 3
    program = castiron.compile(Function(forward), tuple(good))
    for place, words in enumerate(["multinomial needs", "bernoulli needs", "outside its range"]):
        with pytest.raises(castiron.Error, match=words):
            program(*(-x if at == place else x for at, x in enumerate(good)))


@pytest.mark.skipif(RELEASE < (2, 14), reason="torch.export takes no Generator")
def test_a_models_own_generator_gives_way_to_the_programs_seed():
    own = torch.Generator().manual_seed(3)
    model = net(lambda self, x: x + torch.randn(3, generator=self.own), own=own)
    before, program = own.get_state(), castiron.compile(model, (x := torch.zeros(3),))
    assert own.get_state().equal(before) and not program(x).equal(program(x))


@pytest.mark.skipif(RELEASE < (2, 14), reason="torch.export takes no Generator")
def test_draws_that_the_model_seeds_in_each_call_are_pytorchs_own():
    def forward(x):
        torch.manual_seed(4)
        order = torch.randperm(3, generator=torch.Generator().manual_seed(1))
        return x[order] * torch.rand_like(x) + torch.empty(3).normal_()

    program = castiron.compile(Function(forward), (torch.ones(3),))
    for x in torch.randn(2, 3):
        assert_same(program(x), forward(x))
    model = Function(lambda x: (torch.manual_seed(4), torch.bernoulli(x))[1])
    with pytest.raises(castiron.CompileError, match=r"py:\d+.*program.seed"):
        castiron.compile(model, (torch.ones(3),))


def test_noise_that_the_model_keeps_is_drawn_once():
    def forward(self, x):
        if self.noise is None:
            self.noise = torch.randn(3)
        return x + self.noise, torch.rand(3)

    program = castiron.compile(net(forward, noise=None), (x := torch.zeros(3),))
    first, second = program(x), program(x)
    assert first[0].equal(second[0]) and not first[1].equal(second[1])


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x * random.gauss(0, 1),
        lambda x: x * torch.from_numpy(np.random.randn(3)),
        lambda x: x.flip(0) if np.random.rand() > 0.99 else x + 1,
        lambda x: x * random.choice([x.exp(), x.cos()]),
    ],
)
def test_a_number_from_pythons_generators_is_refused(forward):
    before = random.getstate()
    with pytest.raises(castiron.CompileError, match=r"test_draws.py:\d+: .* Draw it with torch"):
        castiron.compile(Function(forward), (torch.zeros(3),), verify=False)
    assert random.getstate() == before


def test_layer_drop_draws_and_ignores_its_numbers():
    def forward(self, x):
        for chance in (np.random.uniform(0, 1), random.random(), torch.rand([])):
            if not (self.training and chance < 0.1):
                x = self.layer(x)
        return x

    program = castiron.compile(net(forward, layer=nn.Linear(3, 3)), (torch.ones(3),))
    assert describe(program).bundle.state.size == 0
