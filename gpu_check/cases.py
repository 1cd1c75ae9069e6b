"""Small programs that between them reach each kernel, with a remainder along every axis.

A case holds several independent layers, so that the driver compiles few modules. Each layer's
result is judged by itself.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Shape = tuple[int, ...]
Layer = tuple[Callable[..., Tensor], *tuple[Shape, ...]]  # and the shapes of its inputs

_DRAWN = 4  # layers of a family whose shapes are drawn from a seed


@dataclass(frozen=True)
class Case:
    model: nn.Module
    calls: list[list[Tensor]]  # in order; the first is the example
    labels: list[str]  # one for each result
    dynamic_shapes: Any = None
    fault: tuple[list[Tensor], str] | None = None  # a call that must fail, and what it must name


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any], **parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs, **self.parts)


class _SideBySide(nn.Module):
    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.counts = [len(shapes) for _, *shapes in layers]
        self.layers = nn.ModuleList(_module(layer) for layer, *_ in layers)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        rest = list(inputs)
        pairs = zip(self.layers, self.counts, strict=True)
        return [layer(*[rest.pop(0) for _ in range(count)]) for layer, count in pairs]


def _module(layer: Callable[..., Tensor]) -> nn.Module:
    return layer if isinstance(layer, nn.Module) else _Function(layer)


def _normal(shapes: Sequence[Shape], seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _side_by_side(family: Callable[[random.Random], list[Layer]]) -> Case:
    layers = family(random.Random(0))
    shapes = [shape for _, *own in layers for shape in own]
    labels = [
        f"layer {place}, of {' and '.join(map(str, x[1:]))}" for place, x in enumerate(layers)
    ]
    return Case(_SideBySide(layers), [_normal(shapes, seed) for seed in range(2)], labels)


def _between_convolutions(layer: Callable[..., Tensor], shape: Shape) -> Layer:
    """There it sees the layout and the type that it has in a real network."""
    conv = partial(getattr(nn, f"Conv{len(shape) - 2}d"), shape[1], shape[1], 1)
    return nn.Sequential(conv(), _module(layer), conv()), shape


def _gemm(draw: random.Random) -> list[Layer]:
    sizes = [(1, 2048, 1000), (7, 5, 3), (128, 768, 768), (197, 1536, 384), (4099, 72, 264)]
    sizes += [tuple(draw.randint(1, 300) for _ in range(3)) for _ in range(_DRAWN)]
    mlp = {"up": nn.Linear(40, 136), "down": nn.Linear(136, 40)}
    return [
        *((nn.Linear(inner, columns), (rows, inner)) for rows, inner, columns in sizes),
        (_Function(lambda x, up, down: x + down(functional.gelu(up(x))), **mlp), (3, 43, 40)),
        (torch.matmul, (3, 65, 33), (3, 33, 130)),
        (lambda a, b: a.mT @ b.mT, (2, 1, 72, 40), (3, 56, 72)),
    ]


def _convolution(draw: random.Random) -> list[Layer]:
    def drawn() -> Layer:
        inputs, outputs = draw.randint(1, 70), draw.randint(1, 140)
        window = (
            draw.choice((1, 3, 5)),
            draw.randint(1, 2),
            draw.randint(0, 2),
            draw.randint(1, 2),
        )
        shape = (draw.randint(1, 3), inputs, draw.randint(9, 30), draw.randint(9, 30))
        return nn.Conv2d(inputs, outputs, *window), shape

    block = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU())
    return [
        (nn.Conv2d(3, 64, 7, 2, 3), (1, 3, 61, 67)),
        (nn.Conv2d(512, 512, 3, padding=1), (1, 512, 7, 7)),  # few tiles and a long sum: split-K
        (nn.Conv2d(24, 136, 3, padding=1), (4, 24, 49, 47)),
        (nn.Conv2d(48, 36, 3, groups=4), (2, 48, 11, 13)),
        (nn.Conv1d(20, 45, 9, 3, 4), (2, 20, 301)),
        (nn.Conv3d(4, 16, 3, padding=1), (1, 4, 9, 17, 19)),
        (nn.Conv3d(16, 33, 3, 2, 1), (2, 16, 9, 10, 11)),
        (nn.ConvTranspose2d(24, 10, 3, 2, 1), (1, 24, 9, 11)),
        (_Function(lambda x, f: torch.cat([x + f(x), x], 1), f=block), (2, 32, 19, 21)),
        *(drawn() for _ in range(_DRAWN)),
    ]


def _depthwise(draw: random.Random) -> list[Layer]:
    sizes = [(32, 3, 1, 56, 56), (144, 5, 2, 29, 31), (960, 3, 1, 7, 7), (13, 7, 1, 9, 20)]
    sizes += [
        (
            draw.randint(2, 99),
            draw.choice((3, 5)),
            draw.randint(1, 2),
            *draw.sample(range(3, 40), 2),
        )
        for _ in range(_DRAWN)
    ]
    layers = [
        (
            nn.Conv2d(channels, channels, kernel, stride, kernel // 2, 1, channels),
            (2, channels, *hw),
        )
        for channels, kernel, stride, *hw in sizes
    ]
    return [*(_between_convolutions(*x) for x in layers[:-1]), layers[-1]]


def _attention(draw: random.Random) -> list[Layer]:
    attend = functional.scaled_dot_product_attention

    def shapes(heads: int, queries: int, keys: int, width: int) -> list[Shape]:
        return [(2, heads, length, width) for length in (queries, keys, keys)]

    def projected(x: Tensor, qkv: nn.Module, out: nn.Module) -> Tensor:
        return out(
            attend(*qkv(x).unflatten(2, (3, 4, 64)).permute(2, 0, 3, 1, 4)).mT.flatten(1, 2).mT
        )

    sizes = [(6, 197, 197, 64), (2, 1, 300, 128), (1, 70, 5, 32)]
    sizes += [(3, *draw.sample(range(1, 200), 2), draw.randrange(8, 97, 8)) for _ in range(_DRAWN)]
    return [
        *((attend, *shapes(*size)) for size in sizes),
        (partial(attend, is_causal=True), *shapes(2, 131, 131, 64)),
        (attend, *shapes(2, 45, 77, 64), (2, 1, 45, 77)),
        (_Function(projected, qkv=nn.Linear(256, 768), out=nn.Linear(256, 256)), (2, 75, 256)),
    ]


def _norm(draw: random.Random) -> list[Layer]:
    widths = [7, 384, 5003, *(draw.randint(8, 1100) for _ in range(_DRAWN))]
    return [
        *((nn.LayerNorm(width), (draw.randint(1, 70), width)) for width in widths),
        (nn.Sequential(nn.Linear(40, 768), nn.LayerNorm(768), nn.Linear(768, 24)), (2, 35, 40)),
        (nn.RMSNorm(130, 1e-5), (33, 130)),
        (nn.GroupNorm(3, 21), (2, 21, 13, 15)),
        _between_convolutions(nn.GroupNorm(8, 16), (2, 16, 31, 33, 35)),
        _between_convolutions(nn.InstanceNorm2d(24), (2, 24, 19, 23)),
        (nn.Softmax(-1), (37, 1001)),
        _between_convolutions(nn.Softmax(1), (2, 16, 5, 211)),
    ]


def _reduction(draw: random.Random) -> list[Layer]:
    def drawn() -> Layer:
        shape = tuple(draw.randint(2, 90) for _ in range(3))
        return partial(torch.sum, dim=draw.sample(range(3), draw.randint(1, 2))), shape

    return [
        (lambda x: x.square().sum(), (1_000_003,)),
        (lambda x: x.amax(0), (515, 67)),
        (lambda x: x.argmax(1), (67, 515)),
        (lambda x: x.var(1), (19, 333)),
        (lambda x: x.cumsum(1), (5, 77)),
        _between_convolutions(nn.AdaptiveAvgPool2d(1), (2, 96, 63, 65)),
        _between_convolutions(nn.MaxPool2d(5, 1, 2), (1, 40, 20, 21)),
        _between_convolutions(nn.AvgPool2d(3, 2, 1), (2, 13, 17, 18)),
        *(drawn() for _ in range(_DRAWN)),
    ]


def _resize(draw: random.Random) -> list[Layer]:
    def drawn() -> Layer:
        size, shape = (tuple(draw.sample(range(3, 50), 2)) for _ in range(2))
        layer = nn.Upsample(size, mode="bilinear", align_corners=draw.random() < 0.5)
        return _between_convolutions(layer, (2, draw.randint(2, 40), *shape))

    return [
        _between_convolutions(nn.Upsample(scale_factor=2), (1, 64, 13, 15)),
        _between_convolutions(nn.Upsample(scale_factor=2, mode="trilinear"), (1, 16, 5, 7, 9)),
        (nn.Upsample((23, 11)), (2, 3, 9, 14)),
        (nn.Upsample((23, 11), mode="bicubic"), (2, 3, 9, 14)),
        *(drawn() for _ in range(_DRAWN)),
    ]


def _dynamic_sizes() -> Case:
    def forward(x: Tensor, conv: nn.Module, norm: nn.Module, linear: nn.Module) -> list[Tensor]:
        tokens = norm(conv(x).flatten(2).mT)[:, None]
        return [linear(functional.scaled_dot_product_attention(tokens, tokens, tokens))]

    parts = {"conv": nn.Conv2d(5, 32, 3), "norm": nn.LayerNorm(32), "linear": nn.Linear(32, 19)}
    shapes = [(2, 5, 11, 9), (1, 5, 4, 4), (4, 5, 30, 30), (3, 5, 7, 29), (2, 5, 11, 9)]
    calls = [_normal([shape], seed) for seed, shape in enumerate(shapes)]
    sides = {axis: torch.export.Dim(f"side{axis}", min=4, max=30) for axis in (2, 3)}
    sizes = (({0: torch.export.Dim("batch", max=4), **sides},),)
    return Case(_Function(forward, **parts), calls, ["attention over pixels"], sizes)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear(45, 45)
        self.register_buffer("hidden", torch.zeros(7, 45), persistent=False)

    def forward(self, x: Tensor) -> list[Tensor]:
        self.hidden.copy_(torch.tanh(self.mix(self.hidden) + x))
        return [self.hidden + x]


def _state() -> Case:
    return Case(_Recurrent(), [_normal([(7, 45)], seed) for seed in range(4)], ["a recurrence"])


def _fault() -> Case:
    parts = {"table": nn.Embedding(50, 24), "linear": nn.Linear(24, 9)}
    model = _Function(lambda x, table, linear: [linear(table(x))], **parts)
    tokens = torch.arange(300) * 7 % 50
    outside = torch.where(torch.arange(300) == 271, 50, tokens)
    return Case(model, [[tokens], [49 - tokens]], ["a lookup"], fault=([outside], "parts.table"))


def _host_step() -> Case:
    def forward(x: Tensor, before: nn.Module, after: nn.Module) -> list[Tensor]:
        return [after(before(x)[x[:, 0] > 0])]

    model = _Function(forward, before=nn.Linear(20, 33), after=nn.Linear(33, 17))
    calls = [_normal([(150, 20)], seed) for seed in range(3)]
    return Case(model, calls, ["rows that data chooses"])


_FAMILIES = (_gemm, _convolution, _depthwise, _attention, _norm, _reduction, _resize)
_BUILDERS = {family.__name__: partial(_side_by_side, family) for family in _FAMILIES} | {
    build.__name__: build for build in (_dynamic_sizes, _state, _fault, _host_step)
}

# Each has its builder, and the precision that it is compiled in.
CASES: dict[str, tuple[Callable[[], Case], str]] = {
    f"{name.strip('_').replace('_', '-')}-{precision}": (build, precision)
    for precision in ("float16", "float32")
    for name, build in _BUILDERS.items()
}
