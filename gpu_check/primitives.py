"""Checks each primitive of gpu.h, on a GPU or in the emulator.

What is expected comes from the PTX ISA manual, in its own terms, and never from the emulator.
`check` needs only NumPy, and the PTX that `prepare` wrote.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from gpu_check.driver import Driver, DriverError

SOURCE = Path(__file__).with_suffix(".c")
PTX = "primitives.ptx"

Run = Callable[..., list[np.ndarray]]  # `Driver.run`, from the kernel's name on
Random = np.random.Generator

_LANE = np.arange(32)[:, None]
_GROUP_ID, _THREAD_ID_IN_GROUP = _LANE >> 2, _LANE % 4


def prepare(folder: Path) -> None:
    from castiron._backends.cuda import toolchain

    (ptx,) = toolchain.compile_ptx([SOURCE.read_text()], lambda *_: None)
    (folder / PTX).write_bytes(ptx)


def check(folder: Path, driver: str | os.PathLike[str] = "libcuda.so.1") -> dict[str, str | None]:
    """What is wrong with each primitive, or None."""
    gpu = Driver(driver)
    with gpu.context(), gpu.module((folder / PTX).read_bytes()) as module:
        run = functools.partial(gpu.run, module)
        return {name: _problem(test, run) for name, test in CHECKS.items()}


def check_emulated(folder: Path) -> dict[str, str | None]:
    from castiron._backends.cuda import emulator

    emulator.add_twins([SOURCE.read_text()], [(folder / PTX).read_bytes()], lambda *_: None)
    with emulator.running() as driver:
        return check(folder, driver)


def _problem(test: Callable[[Run, Random], None], run: Run) -> str | None:
    try:
        with np.errstate(all="ignore"):
            test(run, np.random.default_rng(0))
    except (AssertionError, DriverError) as error:
        return " ".join(str(error).split())
    return None


def _words(random: Random, count: int) -> np.ndarray:
    return random.integers(1 << 32, size=count, dtype=np.uint32)


def _barrier(run: Run, random: Random) -> None:
    size = 99 << 10  # the most that every GPU from sm_80 on gives a block
    blank = np.zeros((3, 256), np.int32)
    (got,) = run("block_exchange", blank, 256, size // 4, blocks=3, threads=256, shared_bytes=size)
    assert_array_equal(got, 1000 * np.arange(3)[:, None] + np.arange(256)[::-1])


def _warp_barrier(run: Run, random: Random) -> None:
    values = _words(random, 64)
    (got,) = run("warp_exchange", values, threads=64, shared_bytes=256)
    assert_array_equal(got, values[np.arange(64) ^ 31])


def _shuffle(run: Run, random: Random) -> None:
    """For shfl.sync.bfly, the source is `lane ^ b`."""
    values = _words(random, 64)
    _, got = run("shuffles", values, np.zeros((64, 32), np.uint32), threads=64)
    assert_array_equal(got, values[np.arange(64)[:, None] ^ np.arange(32)])


def _cp_async(run: Run, random: Random) -> None:
    """`src-size` bytes are copied, and the rest of the 16 are zeros."""
    chunks = random.integers(1, 256, (128, 16), np.uint8)
    sizes = np.arange(128, dtype=np.int32) % 17
    *_, got = run("copies", chunks, sizes, np.zeros_like(chunks), shared_bytes=chunks.nbytes)
    assert_array_equal(got, np.where(np.arange(16) < sizes[:, None], chunks, 0))


def _ldmatrix(run: Run, random: Random, transposed: bool) -> None:
    """Threads 0 to 7 give the rows of the first matrix, and so on. A group of four threads gets a
    row of each, or with .trans a column, and register m is from matrix m."""
    rows = np.arange(64 * 8, dtype=np.uint16).reshape(64, 8)
    chosen = random.permutation(64).astype(np.int32)
    blank = np.zeros((2, 32, 8), np.uint16)
    got = run("load_matrices", rows, chosen, blank, blank, threads=64, shared_bytes=rows.nbytes)
    i = np.arange(8)
    along, across = _GROUP_ID, _THREAD_ID_IN_GROUP * 2 + i % 2
    row, column = (across, along) if transposed else (along, across)
    matrices = rows[chosen].reshape(2, 4, 8, 8)
    assert_array_equal(got[2 + transposed], matrices[:, i // 2, row, column])


def _mma(run: Run, random: Random) -> None:
    """From "Matrix Fragments for mma.m16n8k16 with floating point type"."""
    group, pair = _GROUP_ID, _THREAD_ID_IN_GROUP * 2
    i = np.arange(8)
    a_row = np.where((i < 2) | ((i >= 4) & (i < 6)), group, group + 8)
    a_column = pair + (i & 1) + np.where(i < 4, 0, 8)
    i = np.arange(4)
    b_row, b_column = pair + (i & 1) + np.where(i < 2, 0, 8), group
    c_row, c_column = np.where(i < 2, group, group + 8), pair + (i & 1)

    # These sums are exact in float32, in any order, but not in float16.
    a, b, c = (random.integers(-200, 200, (2, *shape)) for shape in ((16, 16), (16, 8), (16, 8)))
    *_, got = run(
        "multiply",
        a[:, a_row, a_column].astype(np.float16),
        b[:, b_row, b_column].astype(np.float16),
        c[:, c_row, c_column].astype(np.float32),
        threads=64,
    )
    assert_array_equal(got, (a @ b + c)[:, c_row, c_column])


def _atomic_increment(run: Run, random: Random) -> None:
    """inc(r, s) = (r >= s) ? 0 : r + 1."""
    counter, olds = run(
        "increments", np.array([50], np.uint32), np.zeros(640, np.uint32), 6, blocks=20
    )
    assert_array_equal(np.sort(olds), np.sort([50, *np.arange(639) % 7]))
    assert_array_equal(counter, [639 % 7])


def _atomic_minimum(run: Run, random: Random) -> None:
    values = random.integers(1 << 64, size=640, dtype=np.uint64)
    place, _ = run("least", np.array([(1 << 64) - 1], np.uint64), values, blocks=20)
    assert_array_equal(place, [values.min()])


def _memory_fence(run: Run, random: Random) -> None:
    terms = random.integers(-99, 99, (500, 128)).astype(np.float32)
    blanks = np.full_like(terms, np.nan), np.zeros(1, np.uint32), np.zeros(128, np.float32)
    *_, counter, sums = run("last_block_sums", terms, *blanks, 500, blocks=500, shared_bytes=4)
    assert_array_equal(sums, terms.sum(0))
    assert_array_equal(counter, [0])


def _approximations(run: Run, random: Random) -> None:
    def flushed(x: np.ndarray) -> np.ndarray:
        return np.where(abs(x) < 2.0**-126, 0 * x, x)

    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, -1e-40, -130, 127.9, 128, 3e38, -3e38]
    x = np.array([*edges, *random.uniform(-125, 127, 1024 - len(edges))], np.float32)
    _, powers, reciprocals = run("approximations", x, x, x, blocks=32)
    wide = flushed(x.astype(np.float64))
    # Two units in the last place, and half of one for rounding what is expected.
    for got, wanted in (powers, np.exp2(wide)), (reciprocals, 1 / wide):
        assert_allclose(got, flushed(wanted).astype(np.float32), rtol=2.5 * 2.0**-23)


def _float16(run: Run, random: Random) -> None:
    """Every half, and the floats that lie on and beside every tie."""
    halves = np.tile(np.arange(1 << 16, dtype=np.uint16).view(np.float16), 3)
    following = (halves.view(np.uint16) + np.uint16(1)).view(np.float16).astype(np.float32)
    ties = (halves.astype(np.float32) + following.clip(-65536, 65536)) / 2
    floats = (ties.view(np.int32) + np.repeat(np.int32([-1, 0, 1]), 1 << 16)).view(np.float32)
    *_, widened, rounded = run(
        "conversions", halves, floats, floats, halves, blocks=len(halves) // 32
    )
    assert_array_equal(widened, halves.astype(np.float32))
    assert_array_equal(rounded, floats.astype(np.float16))


def _arithmetic(run: Run, random: Random) -> None:
    """Division and square root are IEEE's, denormals included."""
    x, y = (_words(random, 4096).view(np.float32) for _ in range(2))
    *_, quotients, roots = run("arithmetic", x, y, x, x, blocks=128)
    assert_array_equal(quotients, x / y)
    assert_array_equal(roots, np.sqrt(x))


def _scalar_maths(run: Run, random: Random) -> None:
    x = np.geomspace(1e-3, 1e12, 32)
    _, got = run("scalar_maths", x, np.zeros((32, 4)))
    wanted = [np.sin(x), np.cosh(np.log(x)), x**0.3, np.arctan2(x, -2)]
    assert_allclose(got, np.stack(wanted, 1), rtol=1e-14)  # cosh magnifies the logarithm's error


CHECKS: dict[str, Callable[[Run, Random], None]] = {
    "barrier": _barrier,
    "warp_barrier": _warp_barrier,
    "shuffle_xor": _shuffle,
    "cp_async": _cp_async,
    "ldmatrix": functools.partial(_ldmatrix, transposed=False),
    "ldmatrix_transposed": functools.partial(_ldmatrix, transposed=True),
    "mma": _mma,
    "atomic_increment": _atomic_increment,
    "atomic_minimum": _atomic_minimum,
    "memory_fence": _memory_fence,
    "approximations": _approximations,
    "float16": _float16,
    "arithmetic": _arithmetic,
    "scalar_maths": _scalar_maths,
}
