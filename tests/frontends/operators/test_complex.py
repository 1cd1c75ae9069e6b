"""Complex tensors: inside a model, as its state, and as its inputs and results."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import Function, assert_same, check, eager, net
from torch import nn
from torch.export import Dim

import castiron
from castiron._cli import main
from frontends.operators.together import check_all, named


def noise(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def test_arithmetic_and_functions():
    unary = """abs angle sgn neg conj_physical reciprocal square exp exp2 expm1 log log2 log10 log1p
        sqrt rsqrt sin cos tan sinh cosh tanh sigmoid isnan isinf isfinite real imag"""
    functions = {
        **named(torch, unary),
        **named(torch, "add sub mul div pow eq ne", 2),
        **{f"power {n}": lambda a, _, n=n: a**n for n in (0, 3, -2, 0.5, 1.7, 1 + 2j)},
        "numbers": lambda a, _: (2 - a * 1j) / (3 + 4j) + 1 / a + 2j**a.real,
        "with reals": lambda a, b: (a + b.real[0]) * b.imag / a.abs() - (b.real - a),
        "factors": lambda a, b: torch.add(a, b.real, alpha=2j) + torch.sub(a.real, b, alpha=3),
        "polar": lambda a, b: torch.polar(a.real, b.imag[:1] * 50) + torch.complex(a.real, b.imag),
        "lazy conjugate": lambda a, b: a.conj().imag + (a.conj() * b.mH.mT).resolve_conj(),
        "float64": lambda a, b: torch.exp(1j * a.real.double()).to(torch.complex64) * b.cdouble(),
    }
    check_all(functions, noise(3, 11), noise(3, 11))


def test_values_on_the_axes_and_far_from_one():
    parts = torch.tensor([0.0, -0.0, 1.0, -2.0, 1e-30, -3e30])
    z = torch.complex(*torch.cartesian_prod(parts, parts).T.contiguous())

    def model(z):
        return z.abs(), z.angle(), z.sqrt(), z.sgn(), (1 + 1j) / (z + (z == 0))

    got = castiron.compile(Function(model), (z,), verify=False)(z)
    torch.testing.assert_close(got, model(z), rtol=1e-5, atol=1e-36)


def test_moves_sums_and_products():
    places, weight, bias = torch.tensor([2, 0, 2]), noise(5, 4, 3), noise(5)

    def assigned(a, b):
        y = torch.zeros(3, 4, 6, dtype=torch.complex64)
        y[:, :2] = a[:, 2:] * b[0, 0]
        y[1, 3] = 2j
        y.imag[2] += 1
        y.conj().mul_(1 + 1j)
        y[places[:2], 0] = b[0, 1]
        return y

    functions = {
        "views": lambda a, _: a.permute(2, 0, 1).flatten(1)[1::2, None].expand(-1, 2, -1).flip(-1),
        "joined": lambda a, b: torch.stack([torch.cat([a, b.real], -1)] * 2, -1).roll(1, 0),
        "pieces": lambda a, b: a.chunk(2, -1)[1] * b.unbind(1)[2][:, None, :3],
        "indexed": lambda a, b: a[places, :, -1] + b.index_select(-1, places).sum(-1),
        "masked": lambda a, b: a[b.real > 0],
        "padded": lambda a, _: F.pad(F.pad(a, (1, 2), value=3.0), (2, 0), "reflect"),
        "chosen": lambda a, b: (
            torch.where(a.real > 0, a, b.imag).masked_fill(b.imag > 1, 2j).tril()
        ),
        "filled": lambda a, _: torch.ones_like(a) + torch.full_like(a, 1j) + a.new_zeros(6),
        "sums": lambda a, b: a.cumsum(-1) - b.mean((0, -1), keepdim=True) + a.sum(),
        "products": lambda a, b: a.cumprod(-1) + b.prod(1, keepdim=True),
        "spread": lambda a, _: a.std(1) + torch.linalg.vector_norm(a, dim=1),
        "as reals": lambda a, _: torch.view_as_complex(torch.view_as_real(a).flip(-1)),
        "as floats": lambda a, _: (a.view(torch.float32) + 1).view(torch.complex64),
        "matmul": lambda a, b: a @ b.mH,
        "einsum": lambda a, _: torch.einsum("bix,oix->box", a[..., :3], weight),
        "linear": lambda a, _: F.linear(a.mT, weight[..., 0], bias),
        "convolution": lambda a, _: F.conv1d(a, weight, bias, padding=1),
        "assigned": assigned,
    }
    check_all(functions, noise(3, 4, 6), noise(3, 4, 6))


def test_parameters_state_and_branches():
    def forward(self, x):
        self.memory.mul_(self.poles).add_(x)
        turned = torch.cond(x.sum() > 0, lambda z: z * 1j, lambda z: z.exp(), (self.memory * 1,))
        return (turned * self.poles.conj()).real

    model = net(forward, poles=nn.Parameter(noise(5) / 2), memory=noise(5))
    program, twin = castiron.compile(model, (torch.randn(5),)), copy.deepcopy(model)
    for x in (torch.rand(5), -torch.rand(5), torch.rand(5)):
        assert_same(program(x), eager(twin, x))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def model(z, gain):
        z.mul_(gain)
        return {"spectrum": torch.fft.fft(z), "total": z.sum(), "size": z.abs()}

    path, shapes = tmp_path_factory.mktemp("complex") / "m.iron", (({0: Dim("n", max=9)}, None),)
    castiron.compile(Function(model), (noise(3, 4), torch.rand(4)), dynamic_shapes=shapes).save(
        path
    )
    return model, path


def test_inputs_and_results(saved):
    model, path = saved
    program, gain = castiron.load(path), torch.rand(4)
    for z in (noise(1, 4), noise(4, 9).T):
        tensor, array, want = z.clone(), z.numpy().copy(order="K"), model(z, gain)
        assert_same((program(tensor, gain), tensor), (want, z))
        got = program(array, gain.numpy())
        assert_same({name: torch.from_numpy(x) for name, x in got.items()}, want)
        assert_same(torch.from_numpy(array), z)
    for wrong, message in (
        (torch.randn(3, 4, 2), "needs dtype complex64, got float32"),
        (np.zeros((3, 4), complex), "needs dtype complex64, got complex128"),
        (noise(3, 5), r"needs shape \[n=\d..9, 4\], got \[3, 5\]"),
        (noise(3, 4).conj(), "must not be a conjugate"),
        (1j, "tensor of complex64, got complex"),
    ):
        with pytest.raises(castiron.InputError, match=message):
            program(wrong, gain)


def test_the_command_reads_and_writes_complex_arrays(saved, tmp_path):
    (model, path), z, gain = saved, noise(2, 4), torch.rand(4)
    np.savez(tmp_path / "in.npz", z.numpy(), gain.numpy())
    assert not main(["run", str(path), str(tmp_path / "in.npz"), "-o", str(tmp_path / "out.npz")])
    with np.load(tmp_path / "out.npz") as got:
        assert_same({name: torch.from_numpy(x) for name, x in got.items()}, model(z, gain))


def test_a_conjugate_view_as_input():
    program, z = check(lambda z: z * 2j, noise(4).conj()), noise(4)
    assert_same(program(z), z * 2j)


def test_what_is_missing_is_refused():
    with pytest.raises(castiron.CompileError, match=r"asinh: it is not supported for complex"):
        castiron.compile(Function(torch.asinh), (noise(3),))
