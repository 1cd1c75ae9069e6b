"""What torch.export alone cannot trace either compiles, or is refused with a place and a fix."""

import dataclasses

import numpy as np
import pytest
import timm
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import castiron


class Net(nn.Module):
    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            (self.register_buffer if torch.is_tensor(part) else self.add_module)(name, part)
        self.eval()

    def forward(self, x):
        return self.step(self, x)


def agree(program, model, *args):
    with torch.no_grad():
        torch.testing.assert_close(program(*args), model(*args), rtol=1e-4, atol=1e-5)


def refusal(model, x, **options):
    with pytest.raises(castiron.CompileError) as caught:
        castiron.compile(model.eval(), (x,), **options)
    return str(caught.value)


@dataclasses.dataclass(frozen=True)
class Weights:
    values: torch.Tensor
    peak = 1.0  # no field

    def __post_init__(self):
        object.__setattr__(self, "peak", self.values.max())
        object.__setattr__(self, "values", self.values * 2)


@dataclasses.dataclass
class Batch:
    rows: torch.Tensor
    weights: Weights
    mask: torch.Tensor | None = None

    def weighted(self):
        return self.rows @ self.weights.values / self.weights.peak


def test_a_plain_dataclass_is_an_argument():
    model = Net(lambda _, batch: batch.weighted())
    example, other = (Batch(torch.rand(rows, 3), Weights(torch.rand(3))) for rows in (2, 5))
    shapes = ([{0: Dim("rows", max=8)}, [None, None]],)
    program = castiron.compile(model, (example,), dynamic_shapes=shapes)
    agree(program, model, other)
    assert castiron.verify(program, model, (other,))["output"] < 1e-5
    assert pytree.tree_leaves(example)[0] is example


@pytest.mark.slow
def test_transformer_takes_any_mask_at_any_length():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Transformer(8, 2, 1, 1, 8, batch_first=True)

        def forward(self, x, mask):
            causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
            return self.layers(x, x, src_mask=mask, tgt_mask=causal)

    model, n = Decoder().eval(), Dim("n", min=2, max=9)
    example = (torch.rand(2, 5, 8), nn.Transformer.generate_square_subsequent_mask(5))
    program = castiron.compile(model, example, dynamic_shapes=({1: n}, {0: n, 1: n}))
    agree(program, model, torch.rand(2, 7, 8), torch.ones(7, 7).triu().log())


def test_pooling_keeps_sizes_dynamic():
    def step(_, x):
        pool, row = nn.functional, x[:, :, 0]
        kept = row[..., row[0, 0] > 0]
        torch._check(kept.shape[2] >= 1)
        return (
            pool.max_pool1d(row, row.size(2)),
            pool.max_pool1d(row, 3, 2, 1, ceil_mode=True),
            pool.max_pool1d(row[0], 2),
            pool.avg_pool2d(x, x.shape[2:]),
            pool.max_pool1d(kept, kept.size(2)),
            pool.adaptive_avg_pool1d(kept, 1),
        )

    model, shapes = Net(step), ({0: Dim("batch", max=4), 3: Dim("n", min=4, max=30)},)
    program = castiron.compile(model, (torch.rand(2, 3, 2, 9),), dynamic_shapes=shapes)
    for length in (4, 17):
        agree(program, model, torch.arange(18.0 * length).cos().reshape(3, 3, 2, length))


def test_a_causal_flag_may_depend_on_a_size():
    def step(_, x):
        is_causal = x.shape[1] > 4 and x.shape[2] > 1
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=is_causal)

    model, shapes = Net(step), ({1: Dim("n", min=2, max=9)},)
    program = castiron.compile(model, (torch.rand(1, 3, 4),), dynamic_shapes=shapes)
    for length in (4, 5):
        agree(program, model, torch.rand(1, length, 4))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_python_sees_values_that_no_input_decides(mode):
    @mode()
    def step(self, x):
        if not self.is_ready:
            self.is_ready.fill_(1)
        table = torch.zeros(4)
        table[1:3] = self.counts
        for _ in range(int(table.sum())):
            x = x.sin() + 1
        if torch.equal(self.counts, torch.tensor([1, 2])) and self.scale.weight.abs().max() < 9:
            x = self.scale(x)
        padded = nn.functional.pad(x, (self.counts[1], 0))[:, : self.counts[1] + 2]
        return (
            x.split(self.counts.tolist(), 1),
            x.isfinite()._is_all_true(),
            padded.flip(1) if padded.shape[1] == 4 else x,
        )

    model = Net(step, is_ready=torch.ones(1), counts=torch.tensor([1, 2]), scale=nn.Linear(3, 3))
    agree(castiron.compile(model, (torch.rand(2, 3),)), model, torch.rand(2, 3) * 5)


def test_python_sees_values_beside_state():
    def step(self, x):
        y = x + 1 if self.is_ready else x
        self.total = y if self.total is None else self.total / 2 + y
        return self.total.clone()

    model = Net(step, is_ready=torch.ones(1))
    model.total = None
    program = castiron.compile(model, (torch.rand(3),))
    for x in torch.rand(3, 3):
        agree(program, model, x)


def by_input(self, x):
    table = torch.zeros(2)
    table[:1].copy_(x[0, :1])
    return x + 1 if table.sum() > 0 else x


def by_state(self, x):
    y = x + 1 if self.count > 3 else x
    self.count[0] += 1
    return y


def by_assigned_state(self, x):
    self.count = self.count + 1
    return x + 1 if self.count > 3 else x


def by_later_state(self, x):
    if hasattr(self, "has_run"):
        self.count.add_(1)
    self.has_run = True
    return x + 1 if self.count > 3 else x


def by_chance(self, x):
    return x + 1 if torch.rand(()) > 0.5 else x


@pytest.mark.parametrize("step", [by_input, by_state, by_assigned_state, by_later_state, by_chance])
def test_no_other_value_is_built_in(step):
    message = refusal(Net(step, count=torch.zeros(1)), torch.rand(2, 3))
    assert "test_tracing.py" in message and "torch.cond" in message


@pytest.mark.parametrize(
    ("step", "dim", "words"),
    [
        (
            lambda _, x: x * int(x.shape[1]),
            Dim("n", max=99),
            ["'n'", "makes it 8", "x * int(", "int()"],
        ),
        (lambda _, x: x * len(x[0]), Dim.AUTO(max=99), ["Dimension 1", "x * len(", "len()"]),
        (lambda self, x: self.head(x), Dim("n", max=99), ["'head' (Linear)", "only this size"]),
        (lambda _, x: x * np.sqrt(x.shape[1]), Dim("n", max=99), ["np.sqrt", "n ** 0.5"]),
    ],
)
def test_what_fixes_a_size_is_named(step, dim, words):
    model = Net(step, head=nn.Linear(8, 2))
    message = refusal(model, torch.rand(2, 8), dynamic_shapes=({1: dim},))
    assert all(word in message for word in words), message


def test_advice_on_a_library_needs_no_change_to_it():
    vit = timm.create_model("vit_tiny_patch16_224", depth=1, embed_dim=12, img_size=32)
    shapes = ({2: 16 * Dim("h", min=1, max=8)},)
    message = refusal(vit, torch.rand(1, 3, 32, 32), dynamic_shapes=shapes)
    assert "makes it 32 in the layer 'patch_embed'" in message and "dynamic_img_size" in message

    sizes = {"hidden_size": 12, "intermediate_size": 4, "num_hidden_layers": 1, "vocab_size": 9}
    text = transformers.LongformerModel(transformers.LongformerConfig(attention_window=4, **sizes))
    message = refusal(Net(lambda self, x: self.text(x, x), text=text), torch.full((1, 8), 3))
    assert "'text.encoder" in message and "self.text(x, x)" in message
    assert 'backend="castiron"' in message and "torch.cond" not in message


def test_a_named_dim_works_where_torch_export_rejects_it():
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        conv_dim=(4, 4),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=4,
    )
    model = Net(lambda self, x: self.net(x).logits, net=transformers.Wav2Vec2ForCTC(config))
    example, shapes = (torch.rand(1, 200),), ({1: Dim("samples", min=40, max=999)},)
    with pytest.raises(Exception, match="Constraints violated"):
        torch.export.export(model, example, dynamic_shapes=shapes)
    program = castiron.compile(model, example, dynamic_shapes=shapes)
    for samples in (40, 77, 999):
        agree(program, model, torch.rand(1, samples) - 0.5)


@pytest.mark.parametrize("shapes", [{"batch": (1, 8)}, ({0: torch.export.Dim("n", max=8)},)])
def test_dynamic_shapes_that_leave_out_an_argument_get_advice(shapes):
    args = torch.rand(2, 3), torch.rand(2, 3)
    with pytest.raises(castiron.CompileError, match="needs one entry for each argument"):
        castiron.compile(torch.nn.Bilinear(3, 3, 4).eval(), args, dynamic_shapes=shapes)
