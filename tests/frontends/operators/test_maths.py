"""Pointwise functions: their edges in every dtype, and their accuracy element by element."""

import pytest
import torch
import torch.nn.functional as F
from checking import Function, layers

import castiron
from castiron._backends.cpu.toolchain import maths
from frontends.operators.together import EDGES, all_pairs, check_all, compiled, named

UNARY = """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh
    atanh erf erfc sigmoid floor ceil round trunc sign signbit isinf angle lgamma digamma erfinv"""
BINARY = "pow atan2 hypot fmod remainder floor_divide copysign fmax fmin nextafter logaddexp"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_floats_at_their_edges(dtype):
    functions = {
        **named(torch, UNARY),
        **named(torch, BINARY, 2),
        **named(F, "silu elu softplus mish hardswish hardsigmoid"),
        "trunc_divide": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    }
    functions["frexp"] = lambda x, _: tuple(x.frexp())
    # PyTorch's own vector and scalar code disagree about GELU of infinity.
    functions["gelu"] = lambda x, _: F.gelu(x.nan_to_num(0, 9, -9))
    check_all(functions, *all_pairs(EDGES, dtype))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.int8, torch.uint8], ids=str)
def test_integers_at_their_edges(dtype):
    limits = torch.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 8, 63, 64, limits.max] + [-1, -2, -7, limits.min + 1] * dtype.is_signed
    functions = {
        **named(torch, "abs neg sign floor round signbit bitwise_not sqrt"),
        **named(torch, "pow gcd add mul bitwise_left_shift bitwise_right_shift fmax", 2),
        "lcm": lambda x, y: torch.lcm(x % 11, y % 11),
        "floor_divide": lambda x, y: x // y.where(y != 0, 5),
        "remainder": lambda x, y: x % y.where(y != 0, 5),
        "same": lambda x, _: (x == x, x >= 0, x.bool() > 1),
    }
    check_all(functions, *all_pairs(values, dtype))


def worst_relative_errors(functions, *args):
    _, program = compiled(functions, *args)
    errors = {}
    for name, got in program(*args).items():
        want = functions[name](*(x.double() for x in args))
        errors[name] = float(((got - want).abs() / want.abs().clamp_min(1e-30)).max())
    return errors


def test_vector_functions_are_accurate_in_every_element():
    sizes = torch.logspace(-30, 30, 20_000)
    near = torch.cat([torch.linspace(-0.999, 40, 10_000), torch.logspace(-20, 0, 10_000)])
    angles = torch.cat([torch.linspace(-50, 50, 10_000), torch.logspace(0, 30, 10_000)])
    functions = {
        **named(torch, "log log2 log10"),
        "log near 1": lambda _, x, __: x.abs().log(),
        "log1p": lambda _, x, __: x.log1p(),
        "expm1": lambda _, x, __: x.expm1(),
        "exp2": lambda _, x, __: x.exp2(),
        "pow": lambda _, x, __: x.abs().clamp(0.25, 8) ** x,
        "atan2": lambda _, x, y: x.atan2(y),
        "hypot": lambda x, y, _: x.hypot(x * y),
        "sin": lambda *xs: xs[2].sin(),
        "cos": lambda *xs: xs[2].cos(),
    }
    errors = worst_relative_errors(functions, sizes, near, angles)
    assert max(errors.values()) < 4e-7, errors


def test_special_functions_are_accurate_in_every_element():
    x = torch.cat([torch.logspace(-6, 2.5, 500), torch.linspace(0.1, 30, 500)]).double()
    share = torch.linspace(1e-6, 1 - 1e-6, 1000).double()
    functions = {
        **named(torch.special, "erfcx i0 i0e i1 i1e modified_bessel_k0 scaled_modified_bessel_k1"),
        "digamma": lambda x, _: torch.digamma(x + 2),
        "polygamma": lambda x, _: torch.polygamma(3, x),
        "zeta": lambda x, share: torch.special.zeta(1 + 9 * share, x),
        "igamma": lambda x, share: torch.igamma(20 * share, x),
        "igammac": lambda x, share: torch.igammac(20 * share + 0.1, x),
        "erfinv": lambda _, share: share.erfinv(),
        "ndtri": lambda _, share: torch.special.ndtri(share),
    }
    errors = worst_relative_errors(functions, x, share)
    assert max(errors.values()) < 1e-8, errors


def test_exact_powers_and_logarithms_stay_exact():
    functions = {
        "powers": lambda n: ((2**n).long(), (10 ** n.clamp_max(10)).long()),
        "logarithms": lambda n: (2**n).log2().long(),
    }
    check_all(functions, torch.arange(40.0))


def test_masks_and_integers_leave_a_nest_vectorised():
    functions = {
        "masked": lambda x, mask, _: x.masked_fill(mask, -9).sigmoid(),
        "scaled": lambda x, _, counts: (x * counts).tanh(),
        "decided": lambda x, mask, _: (x.exp() > 1e9) | mask,
    }
    x = torch.randn(5, 203)
    program = check_all(functions, x, x.roll(1) > 0, torch.randint(-3, 4, x.shape))
    assert [layer.kernel for layer in layers(program)] == ["vector loops"] * len(functions)


def test_a_kernel_ends_in_a_mask_or_an_integer():
    weight = torch.randint(-4, 5, (21, 8)).float()
    functions = {
        "masked": lambda x, mask: F.linear(x, weight).masked_fill(mask, 0).atan(),
        "rounded": lambda x, _: F.linear(x, weight + 1).to(torch.int32),
        "decided": lambda x, _: F.linear(x, weight + 2) > 0,
    }
    check_all(functions, torch.randint(-4, 5, (9, 8)).float(), torch.rand(9, 21) > 0.5)


def test_maths_links_for_every_architecture():
    """The linker script refuses an image with relocations, imports or writable data."""
    functions = named(torch, "sin lgamma tanh sinh asinh") | named(torch, "pow fmod atan2", 2)
    functions |= named(torch.special, "bessel_y1 erfcx")
    x = torch.rand(4, dtype=torch.float64) + 0.5
    check_all(functions, x, x + 1, target=["native", "aarch64", "generic"])


def test_a_model_without_scalar_maths_does_not_build_it(monkeypatch):
    asked = []
    monkeypatch.setattr(maths, "recipes", lambda architecture: asked.append(architecture) or [])
    castiron.compile(Function(lambda x: x.log_softmax(0).floor() ** x), (torch.rand(3),))
    assert not asked


def test_orthogonal_polynomials():
    kinds = [f"{shift}chebyshev_polynomial_{x}" for shift in ("", "shifted_") for x in "tuvw"]
    others = (
        "hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p"
    )
    points = torch.tensor([0.0, 0.3, 0.8, 1.0, 1.01], dtype=torch.float64)
    for degrees, names in [([-2, -0.5, 0, 1, 2.7, 9], [*kinds, others]), ([65, 300], kinds[4:])]:
        functions = named(torch.special, " ".join(names), 2)
        check_all(functions, points, torch.tensor(degrees, dtype=torch.float64)[:, None])
