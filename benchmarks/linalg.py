"""Time factorisations of batches of small matrices, and random draws, against eager PyTorch."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, linalg, nn

import castiron
from harness.cli import add_output_options, publish
from harness.markdown import table
from harness.timing import medians

_ROUNDS, _TURN_SECONDS = 5, 0.02

FUNCTIONS: dict[str, Callable[[Tensor], Any]] = {
    "inv": linalg.inv,
    "solve": lambda a: linalg.solve(a, a[..., :1]),
    "det": linalg.det,
    "cholesky": linalg.cholesky,
    "qr": lambda a: tuple(linalg.qr(a)),
    "eigh": lambda a: tuple(linalg.eigh(a)),
    "svd": lambda a: tuple(linalg.svd(a)),
    "matrix_exp": linalg.matrix_exp,
    "rand": torch.rand_like,
    "randn": torch.randn_like,
}


class _Function(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, a: Tensor) -> Any:
        return FUNCTIONS[self.name](a)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linalg", description=__doc__)
    parser.add_argument("--functions", nargs="+", choices=FUNCTIONS, default=list(FUNCTIONS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[3, 4])
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=1)
    add_output_options(parser)
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    results = [row for size in options.sizes for row in _measure(size, options)]
    rows = [
        [name, f"{n}x{n}", f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.1f}"]
        for name, n, ours, theirs in (row.values() for row in results)
    ]
    header = ["function", "matrix", "castiron ns", "PyTorch ns", "speed-up"]
    publish(options, ["Times are for each matrix.", table(header, rows)], results)


def _measure(size: int, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """One program has a method for each function, and is checked as it is compiled."""
    x = torch.randn(options.batch, size, size)
    a = x @ x.mT / size + torch.eye(size)
    methods = {name: torch.export.export(_Function(name), (a,)) for name in options.functions}
    with tempfile.TemporaryDirectory() as folder:
        castiron.compile(methods).save(path := Path(folder, "linalg.iron"))
        program = castiron.load(path, options.threads)
    for name in methods:
        calls = [partial(program.method(name), a), partial(FUNCTIONS[name], a)]
        ours, theirs = (x * 1e9 / options.batch for x in medians(calls, _TURN_SECONDS, _ROUNDS))
        yield {"function": name, "size": size, "castiron_ns": ours, "pytorch_ns": theirs}


if __name__ == "__main__":
    main()
