"""The steps of a random program. Each takes the program and a value's name and shape, and returns
an expression. PyTorch may reject that, and then another step is drawn."""

import math

import torch
from random_layers import weights


def _axis(p, shape):
    return p.dice.randrange(len(shape))


def _same_shape(p, shape):
    return p.pick(lambda value: value.shape == shape)


def _cut(p, shape):
    axis = _axis(p, shape)
    start = p.dice.randrange(shape[axis])
    stop = p.dice.randint(start + 1, shape[axis])
    return f"[{':, ' * axis}{start}:{stop}:{p.dice.choice([1, 1, 2, 3])}]"


def unary(p, x, shape):
    functions = "F.silu F.relu F.relu6 F.gelu F.hardswish torch.sigmoid torch.tanh torch.neg"
    return f"{p.dice.choice(functions.split())}({x})"


def binary(p, x, shape):
    other = p.pick(lambda value: _broadcasts(value.shape, shape))
    forms = ["{} + {}", "{} * {}", "{} - 0.5 * {}", "torch.maximum({}, {})", "{} / (1 + {}.abs())"]
    return p.dice.choice(forms).format(*p.dice.sample([x, other], 2))


def _broadcasts(left, right):
    return all(a == b or 1 in (a, b) for a, b in zip(left[::-1], right[::-1], strict=False))


def with_constant(p, x, shape):
    sizes = [p.dice.choice([1, size]) for size in shape[p.dice.randint(0, len(shape)) :]]
    return f"{x} {p.dice.choice('+*')} {p.constant(torch.randn(sizes))}"


def permute(p, x, shape):
    return f"{x}.permute({p.dice.sample(range(len(shape)), len(shape))})"


def reshape(p, x, shape):
    axis = _axis(p, shape)
    factor = p.dice.choice([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
    forms = [
        f"flatten({axis}, {p.dice.randrange(axis, len(shape))})",
        f"unflatten({axis}, ({factor}, -1))",
        f"reshape({p.dice.sample(shape, len(shape))})",
        f"unsqueeze({axis})",
        "squeeze()",
        "contiguous()",
        "clone()",
    ]
    return f"{x}.{p.dice.choice(forms)}"


def cut(p, x, shape):
    axis = _axis(p, shape)
    forms = [
        _cut(p, shape),
        f".select({axis}, {p.dice.randrange(-shape[axis], shape[axis])})",
        f".chunk(2, {axis})[{p.dice.randint(0, 1)}]",
        f".flip({axis})",
    ]
    return x + p.dice.choice(forms)


def expand(p, x, shape):
    return f"{x}.expand({[p.dice.randint(2, 9) if size == 1 else size for size in shape]})"


def concat(p, x, shape):
    axis = p.dice.choice([1, _axis(p, shape)])

    def fits(value):
        others = (
            a == b for n, (a, b) in enumerate(zip(value.shape, shape, strict=True)) if n != axis
        )
        return value.ndim == len(shape) and all(others)

    pieces = [x, *(p.pick(fits) for _ in range(p.dice.randint(1, 2)))]
    if p.dice.random() < 0.3:
        pieces[:1] = [f"*{x}.chunk(2, {axis})"]
    p.dice.shuffle(pieces)
    return f"torch.cat([{', '.join(pieces)}], {axis})"


def stack(p, x, shape):
    axis = p.dice.randint(0, len(shape))
    ending = p.dice.choice(["", f".sum({axis})"])
    return f"torch.stack([{x}, {_same_shape(p, shape)}], {axis}){ending}"


def write(p, x, shape):
    """What is written is a new tensor, since PyTorch leaves overlapping writes undefined."""
    part, other = p.dice.choice(["", _cut(p, shape)]), _same_shape(p, shape)
    forms = [
        "relu_()",
        "mul_(-2)",
        f"add_({other}{part} * 2)",
        f"copy_({other}{part} + 1)",
        "fill_(3)",
    ]
    if not all(p.values[x].stride()):
        raise ValueError("its elements share memory")
    return f"{x}{part}.{p.dice.choice(forms)}"


def reduce(p, x, shape):
    axes = p.dice.sample(range(len(shape)), p.dice.randint(1, min(2, len(shape))))
    return f"{x}.{p.dice.choice(['sum', 'mean', 'amax'])}({axes}, keepdim={p.dice.random() < 0.7})"


def normalise(p, x, shape):
    channels = shape[1]
    mean, gain, shift = (p.constant(torch.randn(channels)) for _ in range(3))
    forms = [
        f"{x}.softmax({_axis(p, shape)})",
        f"F.layer_norm({x}, {list(shape[-1:])})",
        f"F.group_norm({x}, {math.gcd(channels, 4)}, {gain}, {shift})",
        f"F.batch_norm({x}, {mean}, {p.constant(torch.rand(channels) + 0.5)}, {gain}, {shift})",
    ]
    return p.dice.choice(forms)


def pad(p, x, shape):
    cells = [p.dice.randint(-1, 2) for _ in range(2 * p.dice.randint(1, 2))]
    return f"F.pad({x}, {cells}, value={p.dice.choice([0, 0, 1.5])})"


def _spatial_rank(shape):
    if not 3 <= len(shape) <= 5:
        raise ValueError("not an image")
    return len(shape) - 2


def _convolution(p, x, shape, outputs, groups, kernel):
    d, rank = p.dice, _spatial_rank(shape)
    weight = p.weights(outputs, shape[1] // groups, *[kernel] * rank)
    bias = d.choice([None, p.constant(torch.randn(outputs))])
    stride, dilation = d.choice([(1, 1), (1, 1), (1, 1), (2, 1), (1, 2)])
    padding = d.choice([kernel // 2 * dilation] * 3 + [0, kernel - 1])
    return f"F.conv{rank}d({x}, {weight}, {bias}, {stride}, {padding}, {dilation}, {groups})"


def pointwise_convolution(p, x, shape):
    outputs = p.dice.choice([shape[1], p.dice.randint(1, 40)])
    rank = _spatial_rank(shape)
    return f"F.conv{rank}d({x}, {p.weights(outputs, shape[1], *[1] * rank)})"


def convolution(p, x, shape):
    groups = p.dice.choice([1, 1, math.gcd(shape[1], 2)])
    outputs = p.dice.choice([shape[1], groups * p.dice.randint(1, 20)])
    return _convolution(p, x, shape, outputs, groups, p.dice.choice([1, 2, 3, 3]))


def depthwise_convolution(p, x, shape):
    return _convolution(p, x, shape, shape[1], shape[1], p.dice.choice([2, 3, 3, 5]))


def transposed_convolution(p, x, shape):
    rank = _spatial_rank(shape)
    weight = p.constant(
        weights(p.dice.randint(1, 9), shape[1], *[p.dice.randint(2, 3)] * rank).transpose(0, 1)
    )
    return f"F.conv_transpose{rank}d({x}, {weight}, None, 2, {p.dice.randint(0, 1)})"


def resample(p, x, shape):
    rank = _spatial_rank(shape)
    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    size, mode = [p.dice.randint(1, 12) for _ in range(rank)], p.dice.choice(["nearest", linear])
    window = f"{p.dice.randint(2, 3)}, {p.dice.randint(1, 2)}, 1, ceil_mode={p.dice.random() < 0.3}"
    forms = [
        f"F.{p.dice.choice(['max', 'avg'])}_pool{rank}d({x}, {window})",
        f"F.interpolate({x}, scale_factor=2, mode='{mode}')",
        f"F.interpolate({x}, {size}, mode='{mode}')",
        f"F.adaptive_avg_pool{rank}d({x}, {p.dice.choice([1, size])})",
    ]
    return p.dice.choice(forms)


def product(p, x, shape):
    other = _same_shape(p, shape)
    forms = [
        f"F.linear({x}, {p.weights(p.dice.randint(1, 40), shape[-1])})",
        f"{x} @ {other}.mT",
        f"{x}.mT @ {other}",
        f"({x} @ {other}.mT * 0.25).softmax(-1) @ {_same_shape(p, shape)}",
    ]
    return p.dice.choice(forms)


_ARITHMETIC = [unary, binary, binary, with_constant]
_VIEWS = [permute, reshape, cut, expand]
_CONVOLUTIONS = [pointwise_convolution, convolution, depthwise_convolution]
MIXES = {
    "views": [*_ARITHMETIC, *_VIEWS * 2, concat, stack, write, write, reduce, pad, product],
    "images": [*_ARITHMETIC, *_CONVOLUTIONS * 2, concat, concat, cut, normalise, resample, pad],
    "chains": [unary, binary, pointwise_convolution, pointwise_convolution, depthwise_convolution],
    "everything": [
        *_ARITHMETIC,
        *_VIEWS,
        *_CONVOLUTIONS,
        *[concat, stack, write, reduce, normalise, pad, resample, product, transposed_convolution],
    ],
}
