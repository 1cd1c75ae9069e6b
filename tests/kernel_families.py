"""For each family of kernels, the shapes that it must get right."""

import torch
import torch.nn.functional as F
from random_layers import Case, convolution, dice, linear, weights, with_each_ending
from torch import nn


def _window(d, kernel, *, stride, dilation, slack):
    """A random input size and padding for `kernel`, as arguments of `convolution`."""
    spans = [(k - 1) * step + 1 for k, step in zip(kernel, dilation, strict=True)]
    pads = [(d.randint(0, span // 2 + 1), d.randint(0, span // 2 + 1)) for span in spans]
    space = [
        max(span - sum(pad), 1) + d.randint(0, slack) for span, pad in zip(spans, pads, strict=True)
    ]
    padding = [cells for pad in reversed(pads) for cells in pad]
    return {
        "space": space,
        "kernel": kernel,
        "stride": stride,
        "dilation": dilation,
        "padding": padding,
    }


def random_direct(rank):
    d, cases = dice("direct", rank), []
    for place in range(4):
        groups = (1, 2, 1, 3)[place]
        kernel = [d.choice([1, 2, 3, 5] if rank < 3 else [1, 2, 3]) for _ in range(rank - 1)]
        window = _window(
            d,
            [*kernel, d.choice([2, 3, 4])],
            stride=[d.choice([1, 1, 2, 3]) for _ in range(rank)],
            dilation=[d.choice([1, 1, 2]) for _ in range(rank)],
            slack=(70, 22, 9)[rank - 1],
        )
        cases.append(
            convolution(
                "direct",
                groups * d.randint(2, 9),
                groups * d.randint(1, 36),
                **window,
                groups=groups,
                batch=d.choice([1, 2, 3]),
                bias=d.random() < 0.7,
                planar=d.random() < 0.25,
            )
        )
    return with_each_ending(cases)


def special_direct():
    dice("special direct")
    return with_each_ending(
        [
            convolution("direct", 3, 16, (17, 29), (3, 3), stride=2, padding=1, planar=True),
            convolution("direct", 1, 5, (9, 20), (7, 7), padding=3, batch=2, planar=True),
            convolution("direct", 4, 8, (4, 5, 15), (3, 3, 3), padding=1, planar=True),
            convolution("direct", 5, 7, (6, 19), (2, 4), dilation=(3, 1), padding="same"),
            convolution("direct", 6, 9, (2, 3), (3, 2), padding=5, batch=2),
            convolution("direct", 7, 17, (9, 11), (1, 1), stride=2, bias=False),
            convolution("direct", 6, 30, (7, 8), (3, 3), groups=6, padding=1),
            convolution("direct", 10, 22, (6, 7), (3, 3), groups=2, run_time_weights=True),
            convolution("direct", 5, 5, (20,), (3,), groups=5, padding=1, run_time_weights=True),
        ]
    )


def depthwise():
    d = dice("depthwise")

    def layer(channels, space, kernel, **options):
        return convolution(
            "depthwise", channels, channels, space, kernel, groups=channels, **options
        )

    cases = [
        layer(
            2 * d.randint(1, 20) + 1,
            (d.randint(1, 9), width),
            (taps, taps),
            stride=stride,
            padding=taps // 2,
            batch=d.choice([1, 2]),
            bias=d.random() < 0.7,
        )
        for taps, stride, width in [
            (3, 1, d.randint(33, 50)),
            (3, 2, d.randint(1, 4)),
            (5, 1, d.randint(1, 4)),
            (5, 2, d.randint(17, 40)),
            (7, 1, d.randint(5, 12)),
        ]
    ]
    for rank in (1, 2, 3):
        window = _window(
            d,
            [d.choice([2, 3]) for _ in range(rank)],
            stride=[d.choice([1, 2, 3]) for _ in range(rank)],
            dilation=[d.choice([1, 2, 3]) for _ in range(rank)],
            slack=(60, 20, 7)[rank - 1],
        )
        cases.append(layer(d.randint(2, 40), **window, planar=rank == 2))
    cases.append(layer(9, (700,), (3,), dilation=256, padding=256))
    cases.append(layer(11, (150,), (127,), padding=63))
    cases.append(layer(147, (3, 20), (1, 3), padding=(2, 19)))
    return with_each_ending(cases)


def narrow_groups(lanes):
    """Each size of group that divides a vector, with a last vector that is not always full."""
    d, cases = dice("narrow groups", lanes), []

    def layer(members, groups, *shape, **options):
        channels = members * groups
        return convolution("grouped", channels, channels, *shape, groups=groups, **options)

    sizes = [members for members in (2, 4, 8, 16) if members <= lanes]
    for members, stride in zip(sizes, (1, 2, 1, 2), strict=False):
        space = (d.randint(2, 6), d.randint(17, 40))
        cases.append(
            layer(members, 2 * d.randint(1, 6) + 1, space, (3, 3), stride=stride, padding=1)
        )
    for rank in (1, 3):
        window = _window(
            d,
            [d.choice([2, 3]) for _ in range(rank)],
            stride=[d.choice([1, 2, 3]) for _ in range(rank)],
            dilation=[d.choice([1, 2, 3]) for _ in range(rank)],
            slack=40 // rank**2,
        )
        cases.append(layer(d.choice(sizes), d.randint(2, 5), **window, batch=2, planar=rank == 1))
    return with_each_ending([*cases, layer(4, 43, (3, 2), (5, 5), padding=2)])


def stems():
    """With enough registers they slide, but for the last, whose tiles cross rows."""
    dice("stems")

    def layer(inputs, outputs, space, kernel, **options):
        return convolution("direct", inputs, outputs, space, kernel, planar=True, **options)

    return with_each_ending(
        [
            layer(3, 16, (9, 64), (3, 3), stride=2, padding=1),
            layer(3, 27, (6, 15), (3, 3), stride=2, padding=1, batch=2),
            layer(2, 7, (5, 12), (5, 5), padding=2),
            layer(4, 3, (3, 4, 13), (3, 2, 3), padding=[0, 3, 3, 0, 1, 1]),
            layer(3, 40, (14, 23), (4, 4), stride=4, batch=2),
        ]
    )


def winograd(stride):
    """The last size of each input leaves a different part of a patch."""
    d, cases = dice("winograd", stride), []
    for place, rank in enumerate((2, 3, 2, 3)):
        depth = [d.randint(3, 6)] * (rank - 2)
        cases.append(
            convolution(
                "winograd",
                d.randint(5, 20),
                d.randint(1, 50),
                (*depth, d.randint(3, 16), stride * (4 * d.randint(1, 3) + place)),
                (*[3 if place == 1 else d.choice([1, 2])] * (rank - 2), 3, 3),
                stride=(*[1 if place == 1 else 2] * (rank - 2), stride, stride),
                padding=[1, 1, *(d.randint(0, 3) for _ in range(2 * rank - 2))],
                batch=1 + place // 2,
                bias=place != 2,
                planar=place == 2,
            )
        )
    for groups, inputs, outputs in [(32, 2, 4), (6, 3, 1), (3, 8, 24), (4, 40, 5)]:
        shape = (groups * inputs, groups * outputs, (d.randint(5, 14), d.randint(5, 14)), (3, 3))
        cases.append(convolution("winograd", *shape, groups=groups, stride=stride, padding=1))
    # One panel that is as wide as the input, so that the products replace the ring.
    cases.append(convolution("winograd", 16, 16, (21, 30), (3, 3), stride=stride, padding=1))
    for dilation in [(2, 2), (3, 1), (7, 12)] if stride == 1 else []:
        shape = (9, 10, (d.randint(9, 20), d.randint(9, 20)), (3, 3))
        cases.append(convolution("winograd", *shape, dilation=dilation, padding=dilation, batch=2))
    return with_each_ending(cases)


def slice_pairs(stride):
    """Odd and even depths, with no padding along them, with some, and with more than the taps."""
    d = dice("slice pairs", stride)
    return with_each_ending(
        [
            convolution(
                "by two slices",
                inputs,
                outputs,
                (depth, d.randint(5, 9), d.randint(9, 20)),
                (3, 3, 3),
                stride=(1, stride, stride),
                padding=[1, 1, 1, 0, *ends],
                batch=batch,
            )
            for inputs, outputs, depth, ends, batch in [
                (d.randint(5, 20), d.randint(33, 50), 7, (0, 0), 2),
                (16, 16, 4, (3, 1), 1),
            ]
        ]
    )


def other_taps(scheme):
    """Kernels that are not 3x3, along one axis and along both."""
    d = dice("other taps", scheme.points)
    taps = [3] if scheme.stride == 2 else range(2, scheme.points)
    kernels = [*([(k,), (k, 1)][k % 2] for k in taps), (1, taps[-1]), (taps[-1], taps[0])]
    return [
        convolution(
            "winograd",
            d.randint(5, 12),
            d.randint(1, 20),
            [d.randint(8, 20) for _ in kernel],
            kernel,
            stride=scheme.stride,
            padding=tuple(k // 2 for k in kernel),
        )
        for kernel in kernels
    ]


def matrices():
    d = dice("matrices")

    def sizes(count):
        return [d.randint(2, 45) for _ in range(count)]

    def product(function, *shapes):
        return Case(f"product of {shapes}", function, tuple(map(torch.randn, shapes)), "gemm")

    def pointwise(kernel_name, space, **options):
        return convolution(kernel_name, *sizes(2), space, (1,) * len(space), **options)

    m, k, n = sizes(3)
    return with_each_ending(
        [
            linear((1,), *sizes(2)),
            linear((2, m), 1, n, bias=False),
            linear((m,), k, 1),
            linear((m,), *sizes(2), run_time_weights=True),
            pointwise("gemm", sizes(2), batch=2),
            pointwise("gemm", (2, 3, 5), run_time_weights=True),
            pointwise("gemm", (2, 3), planar=True),
            product(torch.matmul, (2, 3, m, k), (2, 3, k, n)),
            pointwise("transposed gemm", (7, d.randint(5, 12)), batch=2, planar=True),
            product(lambda a, b: a @ b.mT, (3, m, k), (3, n, k)),
            product(lambda a, b: a.mT @ b, (2, 1, k, m), (3, k, 32)),
        ]
    )


def recurrent_layers():
    """Units and rows below, at and above a tile, and steps that are large enough to be shared."""
    d = dice("recurrent layers")

    def layer(kind, units, batch, **options):
        module = kind(3, units, **options).eval().requires_grad_(False)
        x = 2 * torch.randn(d.randint(2, 5), batch, 3)
        return Case(f"{module} on {tuple(x.shape)}", lambda x: module(x)[0], (x,), "recurrent")

    return [
        layer(nn.LSTM, d.randint(65, 90), 11, bidirectional=True),
        layer(nn.LSTM, d.randint(9, 40), 2, proj_size=d.randint(1, 8)),
        layer(nn.GRU, d.randint(215, 230), 1),
        layer(nn.RNN, d.randint(1, 7), 3),
    ]


def transposed_convolutions():
    d = dice("transposed convolutions")

    def layer(space, kernel, stride, padding=0, extra=0, groups=1, dilation=1):
        inputs, outputs = groups * d.randint(2, 7), d.randint(2, 10)
        weight, bias = weights(inputs, outputs, *kernel), torch.randn(groups * outputs)
        options = (stride, padding, extra, groups, dilation)
        convolve = getattr(F, f"conv_transpose{len(space)}d")
        x = torch.randn(d.choice([1, 2]), inputs, *space)
        name = f"transposed {tuple(x.shape)} by {tuple(weight.shape)}, {options}"
        kernel_name = "gemm" if kernel == stride else "direct"
        return Case(name, lambda x: convolve(x, weight, bias, *options), (x,), kernel_name, 1)

    return with_each_ending(
        [
            layer((d.randint(2, 7), 5), (2, 2), (2, 2)),
            layer((4, d.randint(2, 9)), (3, 4), (1, 2), padding=1, extra=(0, 1), groups=2),
            layer((d.randint(5, 30),), (3,), (4,), padding=2, extra=3, dilation=2),
            layer((2, 3, 4), (3, 1, 2), (2, 1, 1), padding=(1, 0, 0)),
        ]
    )
