"""Time embedding or reranking against sentence-transformers on ONNX Runtime and OpenVINO."""

import argparse
import contextlib
import importlib.util
import random
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import castiron
import castiron.llm
from benchmarks.embedding import peers
from benchmarks.options import add_timing_options
from harness import cache
from harness.cli import add_output_options, exit_on_child_error, progress, publish
from harness.machine import describe, pick_cpus
from harness.markdown import table
from harness.process import Worker, in_child
from harness.timing import rounds, timed

_PRECISIONS = {"float32": None, "int8": "int8"}
_CALIBRATION = 64  # sentences, for OpenVINO; none of them is timed
_QUERY = "Who was hurt in the fighting?"
_PACKAGES = ["castiron", "sentence-transformers", "onnxruntime", "openvino", "nncf"]


@dataclass(frozen=True)
class Row:
    precision: str
    threads: int
    engine: str
    per_second: float
    decibels: float  # against sentence-transformers on PyTorch, in float32
    lead: float  # castiron's

    def cells(self) -> list[object]:
        figures = (f"{self.per_second:.0f}", f"{self.decibels:.1f}", f"{self.lead:.2f}x")
        return [self.precision, self.threads, self.engine, *figures]


def main() -> int:
    options = _parse()
    torch.set_num_threads(1)  # a pool of threads would not survive the workers' fork
    importlib.import_module("sentence_transformers")  # once, for all workers
    items: list[Any] = _sentences(options.texts)
    items = [(_QUERY, text) for text in items] if options.rerank else items
    calibration, items = items[:_CALIBRATION], items[_CALIBRATION:][: options.count]
    with exit_on_child_error():
        files, expected = _prepare(options, calibration, items)
        rows = [
            row
            for precision in options.precisions
            for threads in options.threads
            for row in _race(options, files[precision], precision, threads, items, expected)
        ]
    setup = describe("native", _PACKAGES)
    header = ["precision", "threads", "engine", "texts a second", "dB", "castiron's lead"]
    what = f"{options.model}, on {len(items)} sentences in one call."
    publish(
        options, [setup, what, table(header, map(Row.cells, rows))], vars(setup) | {"rows": rows}
    )
    return 0


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.embedding", description=__doc__)
    add = parser.add_argument
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="its name on the Hub")
    add("--rerank", action="store_true", help="the model is a cross-encoder")
    add("--texts", type=Path, help="a file of prose (default: the Lee corpus of news, from gensim)")
    add("--count", type=int, default=512, help="sentences in a call (default: 512)")
    add("--precisions", nargs="+", choices=_PRECISIONS, default=list(_PRECISIONS))
    add("--rounds", type=int, default=3, help="the fewest turns for each engine (default: 3)")
    add_timing_options(parser, seconds=0)
    add_output_options(parser)
    return parser.parse_args()


def _sentences(path: Path | None) -> list[str]:
    if path is None:
        if not (gensim := importlib.util.find_spec("gensim")) or not gensim.origin:
            sys.exit("Install gensim, which has the default sentences, or give --texts.")
        path = Path(gensim.origin).parent / "test/test_data/lee_background.cor"
    found = re.split(r'(?<=[.?!])\s+(?=[A-Z"])|\s*\n\s*', path.read_text("utf-8").strip())
    distinct = list(dict.fromkeys(found))
    return random.Random(0).sample(distinct, len(distinct))


def _prepare(
    options: argparse.Namespace, calibration: list[Any], items: list[Any]
) -> tuple[dict[str, dict[str, Path]], np.ndarray]:
    """Each engine's file at each precision, and PyTorch's answers."""

    def made(write: Callable[..., object], *given: object, key: object = None) -> Path:
        progress(f"preparing: {write.__name__.strip('_')}")
        name = cache.digest(write.__name__, options.model, key, *given)
        fill = partial(in_child, partial(write, options, *given), fork=True)
        return cache.fill(cache.root("embedding") / name, fill)

    theirs = made(_convert, calibration, key=describe("", _PACKAGES[1:]))
    files = {
        precision: {"castiron": made(_compile, precision, key=cache.source_digest()) / "model.iron"}
        | {name: theirs / file for (name, at), file in peers.FILES.items() if at == precision}
        for precision in options.precisions
    }
    return files, np.load(made(_answer, items) / "expected.npy")


def _library_model(options: argparse.Namespace) -> Any:
    import sentence_transformers as library

    kind = library.CrossEncoder if options.rerank else library.SentenceTransformer
    return kind(options.model, device="cpu")


def _convert(options: argparse.Namespace, calibration: list[Any], folder: Path) -> None:
    peers.convert(_library_model(options), calibration, folder)


def _compile(options: argparse.Namespace, precision: str, folder: Path) -> None:
    program = castiron.compile(f"hf:{options.model}", quantize=_PRECISIONS[precision])
    program.save(folder / "model.iron")


def _answer(options: argparse.Namespace, items: list[Any], folder: Path) -> None:
    model = _library_model(options)
    np.save(folder / "expected.npy", (model.predict if options.rerank else model.encode)(items))


def _race(
    options: argparse.Namespace,
    files: dict[str, Path],
    precision: str,
    threads: int,
    items: list[Any],
    expected: np.ndarray,
) -> Iterator[Row]:
    progress(f"timing {precision} on {threads} threads")
    times: dict[str, list[float]] = {name: [] for name in files}
    with contextlib.ExitStack() as stack:
        start = partial(Worker, fork=True, cpus=pick_cpus(threads))
        workers, noise = {name: stack.enter_context(start()) for name in files}, {}
        for name, worker in workers.items():
            got = worker.call(_load, options, files[name], threads, items)
            noise[name] = 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(got - expected))
        for order in rounds(workers, options.rounds, options.seconds):
            for name in order:
                times[name].append(workers[name].call(_take_turn))
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    for name, seconds in medians.items():
        lead = seconds / medians["castiron"]
        yield Row(precision, threads, name, len(items) / seconds, float(noise[name]), lead)


_loaded: list[Callable[[], np.ndarray]] = []  # in a worker


def _load(options: argparse.Namespace, path: Path, threads: int, items: list[Any]) -> np.ndarray:
    """Its first call gives the answers, and lets an engine prepare for each shape."""
    if path.suffix == ".iron":
        model = castiron.llm.load(path, threads)
        call = model.predict if options.rerank else model.embed
    else:
        peers.put_in(model := _library_model(options), path, threads)
        call = model.predict if options.rerank else model.encode
    _loaded.append(partial(call, items))
    return _loaded[0]()


def _take_turn() -> float:
    return timed(_loaded[0])[0]


if __name__ == "__main__":
    sys.exit(main())
