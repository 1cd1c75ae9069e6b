"""Tensors that a model writes to, and methods that share them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from checking import assert_same, eager
from stages import TARGETS, optimised, plan_of
from torch import nn
from torch.export import Dim, export

import castiron
from castiron._backends.cpu.work import TiledNest
from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.sources import open_source
from castiron._ir.sizes import product, upper
from castiron._runtime.program import describe
from frontends.dynamic.sizing import agrees, compiled, saved


class Keeps(nn.Module):
    """Runs `step(cache, x, i)`, and returns a corner of the cache with what that gives."""

    def __init__(self, step, registered=True):
        super().__init__()
        self.step = step
        if registered:
            self.register_buffer("cache", torch.randn(2, 4096, 4))
        else:
            self.cache = torch.randn(2, 4096, 4)
        self.eval()

    def forward(self, x, i):
        return self.step(self.cache, x, i), self.cache[:, :12] + 0


def by_slice(cache, x, i):
    cache[:, 3:5] = x


def by_nested_slices(cache, x, i):
    cache[1, 2:6:2, 1:] += x[0, :, :3]
    cache[0, 5] = cache[1, 2]


def by_index(cache, x, i):
    cache[:, i] = x


def by_index_in_a_layer(cache, x, i):
    cache[1].index_copy_(0, i, x[0])
    cache[0].index_add_(0, i, x[1])


def at_a_position(cache, x, i):
    start = i[0].item()
    torch._check(start >= 0)
    torch._check(start <= 4094)
    cache[:, start : start + 2] = x


def narrowed(cache, x, i):
    cache.narrow(1, i[0].item(), 2).copy_(x)


def shifting(cache, x, i):
    cache[:, 2:10] = cache[:, :8].clone()
    cache[:, :2] = x


def exchanging(cache, x, i):
    old, twice = cache[:, 4:6].clone(), cache[:, 5:7] * 2
    cache[:, 4:6] = x
    return old, twice + cache[:, 4:6]


def restoring(cache, x, i):
    old = cache[:, :4].clone()
    cache[:, 2:6] += 1
    seen = cache[:, :8] * 2
    cache[:, :4] = old
    return seen


WRITES = [
    by_slice,
    by_nested_slices,
    by_index,
    by_index_in_a_layer,
    at_a_position,
    narrowed,
    shifting,
    exchanging,
    restoring,
]


def some_calls():
    return [(torch.randn(2, 2, 4), torch.tensor(i)) for i in ([1, 7], [7, 2], [0, 9])]


@pytest.mark.parametrize("step", WRITES)
def test_a_partial_write_persists_and_touches_only_its_part(step):
    model, calls = Keeps(step), some_calls()
    source = open_source(model, calls[0], None)
    program = castiron.compile(source.program, verify=False)
    for args in calls:
        agrees(program, model, *args)
    for work in (x.work for x in plan_of(optimised(capture([source], None)[0]), TARGETS[1]).steps):
        if isinstance(work, TiledNest):
            assert upper(product(loop.count for loop in work.loops)) <= 2 * 12 * 4


def test_an_input_is_updated_in_place():
    def function(cache, x):
        cache[:, 3:5] = x
        return cache[:, :8].sum()

    cache, x = torch.zeros(2, 4096, 4), torch.randn(2, 2, 4)
    program = compiled(function, cache, x, verify=True)
    program(cache, x)
    assert torch.equal(cache[:, 3:5], x)
    assert describe(program).routines[0].arena_bytes < 1024


def test_a_tensor_that_is_written_is_state_even_if_it_is_no_buffer():
    model, calls = Keeps(by_index, registered=False), some_calls()
    program = compiled(model, *calls[0], verify=True)
    for args in calls:
        agrees(program, model, *args)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.tensor([5.0]))
        self.register_buffer("before", torch.tensor([7.0]))
        self.eval()

    def forward(self, x):
        oldest = self.before.clone()
        self.before.copy_(self.last)
        self.last = self.last + x
        return oldest


def test_reset_clone_and_save_start_from_the_initial_state(tmp_path):
    model, one = Counter(), torch.ones(1)
    program = castiron.compile(model, (one,))
    assert (model.last, model.before) == (5, 7)
    assert [program(one).item() for _ in range(4)] == [7, 5, 6, 7]
    program.save(tmp_path / "m.iron")
    assert program.clone()(one) == castiron.load(tmp_path / "m.iron")(one) == 7
    assert program(one) == 8
    program.reset()
    assert [program(one).item() for _ in range(2)] == [7, 5]


def test_checking_an_exported_program_leaves_its_state_alone():
    model = Counter()
    exported = export(model, (torch.ones(1),))
    castiron.compile(exported)
    assert exported.state_dict["last"] == model.last == 5


def test_an_attribute_that_starts_in_the_class_is_state():
    class Model(nn.Module):
        hidden = torch.zeros(1)

        def forward(self, x):
            self.hidden = self.hidden + x
            return self.hidden

    program = compiled(Model(), torch.ones(1), verify=True)
    assert [program(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]


class Assigns(nn.Module):
    def __init__(self, step, inner=None):
        super().__init__()
        self.a, self.b = nn.Buffer(torch.randn(3)), nn.Buffer(torch.randn(3))
        self.step, self.inner = step, inner
        self.eval()

    def forward(self, x):
        return self.step(self, x), self.inner and self.inner(x)


def keeping_the_old(self, x):
    old, self.a = self.a, x * 2
    return old[1:]


def swapping(self, x):
    self.a, self.b = self.b, self.a
    return self.a * x


def delaying(self, x):
    oldest, self.b, self.a = self.b, self.a, x
    return oldest


def caching(self, x):
    self.b = torch.arange(6)
    return x * self.b[3:]


def test_buffers_may_be_assigned_to_at_any_depth():
    model = None
    for step in (caching, delaying, swapping, keeping_the_old):
        model = Assigns(step, model)
    program = compiled(model, torch.ones(3))
    for x in torch.randn(4, 3):
        agrees(program, model, x)


@pytest.mark.parametrize("export_first", [False, True])
@pytest.mark.parametrize("new", [lambda a: a[:1] * 2, torch.Tensor.double], ids=["shape", "dtype"])
def test_a_buffer_must_keep_its_shape_and_dtype(new, export_first):
    model, args = Assigns(lambda self, x: setattr(self, "a", new(self.a + x))), (torch.ones(3),)
    with pytest.raises(castiron.CompileError, match=r"'a' is float32\[3\], and the model assigns"):
        castiron.compile(export(model, args) if export_first else model, args, verify=False)


def test_an_export_that_overwrites_what_the_model_kept_is_refused(tmp_path):
    path = saved(Assigns(keeping_the_old), tmp_path / "m.pt2", torch.ones(3))
    with pytest.raises(castiron.CompileError, match="keeps the tensor that was there"):
        castiron.compile(path)


def test_two_names_for_overlapping_state_are_refused():
    model = Keeps(lambda cache, x, i: (by_slice(cache, x, i), model.half_of_it + 0)[1])
    model.half_of_it = model.cache[0]
    with pytest.raises(castiron.CompileError, match="same memory"):
        castiron.compile(export(model, some_calls()[0]))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(20, 256), nn.Linear(256, 2304)
        self.register_buffer("keys", torch.zeros(1, 24, 768))
        self.register_buffer("values", torch.zeros(1, 24, 768))
        self.register_buffer("length", torch.tensor(0))
        self.eval()

    def forward(self, tokens):
        places = self.length + torch.arange(tokens.shape[1])
        q, k, v = self.mix(self.embed(tokens)).chunk(3, -1)
        self.keys[:, places], self.values[:, places] = k, v
        self.length += tokens.shape[1]
        visible = torch.arange(24) <= places[:, None]
        return F.scaled_dot_product_attention(q, self.keys, self.values, visible)[:, -1]


class Length(nn.Module):
    """Only reads the state, and under another name."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self):
        return self.decoder.length * 1


def test_methods_share_weights_and_state(tmp_path):
    model, prompt, token = Decoder(), torch.randint(20, (1, 5)), torch.tensor([[3]])
    torch.export.save(export(copy.deepcopy(model), (token,)), tmp_path / "decode.pt2")
    methods = {
        "prefill": export(model, (prompt,), dynamic_shapes=({1: Dim("n", min=2, max=12)},)),
        "decode": tmp_path / "decode.pt2",
        "length": export(Length(model), ()),
    }
    program = castiron.compile(methods)
    decode, length = program.method("decode"), program.method("length")
    assert_same(program(prompt), eager(model, prompt))
    for _ in range(3):
        agrees(decode, model, torch.randint(20, (1, 1)))
    assert length() == 8
    decode.reset()
    assert length() == 0
    assert describe(program).file_bytes < 1.25 * model.mix.weight.nbytes


def test_methods_must_agree_on_their_initial_state():
    first, second, args = Counter(), Counter(), (torch.ones(1),)
    second(*args)
    with pytest.raises(castiron.CompileError, match="different contents of"):
        castiron.compile({"a": export(first, args), "b": export(second, args)})


def test_state_that_may_or_may_not_be_shared_is_refused():
    def weighted():
        model = Counter()
        model.unused = nn.Linear(2, 2)
        return model

    model, args = weighted(), (torch.ones(1),)
    first = export(model, args)
    with pytest.raises(castiron.CompileError, match="modules with different weights"):
        castiron.compile({"a": first, "b": export(weighted(), args)})
    with pytest.raises(castiron.CompileError, match="give it one name"):
        castiron.compile({"a": first, "b": export(nn.Sequential(copy.deepcopy(model)), args)})


@pytest.mark.parametrize("methods", [{}, {"a": nn.ReLU()}, {1: "a.pt2"}])
def test_a_dict_holds_named_exports(methods):
    with pytest.raises(castiron.CompileError, match="A dict gives methods by name"):
        castiron.compile(methods)


@pytest.mark.parametrize("strict", [False, True])
def test_a_static_cache_from_transformers(strict):
    from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 30, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    llama = LlamaForCausalLM(LlamaConfig(**sizes, **heads, tie_word_embeddings=True))
    cache = {"batch_size": 1, "max_cache_len": 8}
    llama.generation_config = GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )
    model = TorchExportableModuleWithStaticCache(llama.eval())
    calls = [
        {"input_ids": torch.tensor([[token]]), "cache_position": torch.tensor([place])}
        for place, token in enumerate([4, 9, 2])
    ]
    with torch.no_grad():
        program = castiron.compile(export(copy.deepcopy(model), (), calls[0], strict=strict))
        for call in calls:
            assert_same(program(**call), model(**call))


def test_windows_and_stacks_of_the_old_state_do_not_see_its_update():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.arange(9.0).reshape(3, 3))

        def forward(self, x):
            windows, twice = self.rows.clone().unfold(0, 2, 1), torch.stack([self.rows] * 2)
            self.rows[0] = x
            return windows * 2, twice * 2

    program, model = castiron.compile(Model().eval(), (torch.ones(3),), verify=False), Model()
    for x in torch.randn(2, 3):
        torch.testing.assert_close(program(x), model(x))
