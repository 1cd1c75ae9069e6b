"""What runs where, and that it behaves as in eager PyTorch."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from checking import assert_same, net
from torch import nn

import castiron
from castiron._support.errors import VerifyError
from castiron._torch_compile import programs


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="castiron", dynamic=dynamic, options=options or None)


def mlp():
    return nn.Sequential(nn.Linear(12, 20), nn.GELU(), nn.Linear(20, 5)).eval()


def test_a_cnn_is_one_program_with_its_weights_inside(activity):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    )
    model(torch.rand(4, 3, 10, 10))
    fast = compiled(model.eval())
    x = torch.rand(2, 3, 10, 10).contiguous(memory_format=torch.channels_last)
    with torch.inference_mode():
        for each in (x * 1, x * 5):
            got, want = fast(each), model(each)
            assert_same(got, want)
            assert got.stride() == want.stride()
    assert (activity.compiles, activity.runs) == (1, 2)
    assert len(activity.modules[0].graph.find_nodes(op="placeholder")) == 1


def test_the_fast_paths_of_pytorchs_transformer_layers_are_compiled(activity):
    def forward(self, x, padding, future):
        x = self.second(self.first(x, src_key_padding_mask=padding), future)
        return self.attention(x, x, x, key_padding_mask=padding)

    model = net(
        forward,
        first=nn.TransformerEncoderLayer(16, 2, 24, batch_first=True),
        second=nn.TransformerEncoderLayer(16, 4, 8, 0, "gelu", batch_first=True, norm_first=True),
        attention=nn.MultiheadAttention(16, 2, batch_first=True),
    )
    for weight in model.parameters():
        nn.init.uniform_(weight, -0.5, 0.5)
    future = nn.Transformer.generate_square_subsequent_mask(5)
    inputs = torch.rand(2, 5, 16), torch.arange(5) >= torch.tensor([[3], [5]]), future
    with torch.no_grad():
        assert_same(compiled(model)(*inputs), model(*inputs))
    assert (activity.compiles, activity.runs) == (1, 1)
    assert len(activity.modules[0].graph.find_nodes(op="placeholder")) == 3


@torch.library.custom_op("torch_compile_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)


doubled.register_fake(torch.empty_like)


def test_what_castiron_lacks_stays_in_pytorch_and_so_do_random_draws(activity):
    def forward(self, x):
        x = torch.special.airy_ai(self.first(x)).tanh() + 1
        x = doubled(x) + torch.rand_like(x)
        torch._dynamo.graph_break()
        return self.second(x)

    model, x = net(forward, first=nn.Linear(6, 6), second=nn.Linear(6, 2)), torch.rand(3, 6)
    results = []
    for run in (compiled(model), model):
        torch.manual_seed(3)
        with torch.no_grad():
            results.append([run(x), run(x), torch.rand(2)])
    assert_same(*results)
    assert (activity.compiles, activity.runs) == (4, 8)


def test_writes_and_shared_memory_are_as_in_eager(activity):
    def forward(self, x):
        self.count += 1
        y = self.layer(x).relu_()
        y[0] = self.count
        x.add_(y)
        return x, x[1:], y, y.t()[::2], y.shape[0]

    model = net(forward, layer=nn.Linear(4, 4), count=torch.zeros(()))
    twin, fast = copy.deepcopy(model), compiled(model)
    x = torch.rand(3, 4)
    ours, theirs = x.clone(), x.clone()
    with torch.no_grad():
        for _ in range(3):
            got, want = fast(ours), twin(theirs)
            assert got[0] is ours
            for results in (got, want):
                results[1].mul_(2), results[3].sub_(1)
            assert_same((got, ours, model.count), (want, theirs, twin.count))
    assert (activity.compiles, activity.runs) == (1, 3)


def test_dynamic_sizes_get_bounds_that_grow(activity):
    def forward(self, x, scale):
        y = self.norm(self.layer(x)).reshape(x.shape[0] * 2, -1)
        return y.softmax(0) * scale

    model = net(forward, layer=nn.Linear(4, 6), norm=nn.LayerNorm(6))
    fast, counts = compiled(model, dynamic=True), []
    with torch.no_grad():
        for rows, scale in [(5, 0.5), (2, 0.5), (31, 0.5), (40, 0.5), (7, 0.25), (9, 3.0)]:
            x = torch.rand(rows, 4)
            assert_same(fast(x, scale), model(x, scale))
            counts.append(activity.compiles)
    assert counts == [1, 1, 1, 2, 3, 3]
    assert activity.runs == 6


def test_a_growing_cache_has_one_program(activity):
    def step(query, keys, values):
        keys, values = torch.cat([keys, query], 2), torch.cat([values, query * 2], 2)
        return F.scaled_dot_product_attention(query, keys, values), keys, values

    fast, cache = compiled(step), (torch.rand(1, 2, 5, 8), torch.rand(1, 2, 5, 8))
    for query in torch.rand(14, 1, 2, 1, 8):
        got = fast(query, *cache)
        assert_same(got, step(query, *cache))
        cache = got[1:]
    assert (activity.compiles, activity.runs) == (2, 14)  # Dynamo's first graph is of one size


def test_gradients_are_those_of_eager(activity):
    def forward(self, x):
        y = self.body(x + self.cached)
        return y, y.argmax(1), x.detach() * 2

    with torch.inference_mode():
        cached = torch.rand(12)
    model = net(forward, body=mlp(), cached=cached)
    model.body[0].bias.requires_grad = False
    found = []
    for run in (compiled(model), model):
        model.zero_grad()
        x, hooked = torch.linspace(-1, 2, 36).view(3, 12).requires_grad_(), []
        hook = model.body[2].weight.register_hook(hooked.append)
        results = run(x)
        (slope,) = torch.autograd.grad(results[0].mul_(3).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        hook.remove()
        gradients = [x.grad, *(each.grad for each in model.parameters())]
        found.append([results, [y.requires_grad for y in results], gradients, hooked])
    assert_same(*found)
    assert activity.runs == 1


def test_training_autocast_and_other_devices_stay_in_pytorch(activity):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout())
    twin, x, found = copy.deepcopy(model), torch.rand(5, 4), []
    for module, run in ((model, compiled(model)), (twin, twin)):
        torch.manual_seed(0)
        run(x).square().sum().backward()
        module.eval()
        with torch.no_grad(), torch.autocast("cpu"):
            found.append([run(x), module[0].weight.grad, module[1].running_var])
    assert_same(*found)
    assert compiled(lambda x: x.sin() + 1)(x.to("meta")).is_meta
    assert_same(compiled(torch.vmap(lambda x: x.sum().cos()))(x), x.sum(1).cos())
    assert activity.runs == 0


def test_threads_share_one_program_and_errors_are_pytorchs(activity):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 3)).eval().requires_grad_(False)
    fast, calls = compiled(model, threads=2), torch.randint(9, (24, 5)).unbind()
    fast(calls[0])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, calls)), list(map(model, calls)))
    with pytest.raises(IndexError):
        fast(calls[0] + 9)
    assert (activity.compiles, activity.runs) == (1, 25)


def test_options_reach_the_compiler(activity):
    model, x = mlp(), torch.rand(4, 12)
    with torch.no_grad():
        got = compiled(model, quantize="w4", keep_float=["2"])(x)
        assert_same(got, castiron.compile(model, (x,), quantize="w4", keep_float=["2"])(x), 0)
        assert not torch.allclose(got, model(x), atol=1e-4)
        assert_same(compiled(lambda x: F.silu(x), quantize="w4")(x), F.silu(x))
    assert activity.runs == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_autotune": True}, "no option 'max_autotune'"),
        ({"quantize": "int8"}, "cannot be calibrated"),
        ({"precision": "half"}, "no precision 'half'"),
        ({"threads": 0}, "threads is a number"),
    ],
)
def test_bad_options_are_refused(activity, options, words):
    with pytest.raises(Exception, match=words):
        compiled(lambda x: x + 1, **options)(torch.ones(2))


def test_a_region_that_fails_its_check_runs_in_pytorch_with_a_warning(monkeypatch, caplog):
    def failing(*args, **options):
        raise VerifyError("The answers differ.")

    monkeypatch.setattr(programs, "compile", failing)
    x = torch.rand(3)
    assert_same(compiled(lambda x: x.exp())(x), x.exp())
    assert "to PyTorch: The answers differ." in caplog.text
