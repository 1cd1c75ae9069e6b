"""Time the export for the web against onnxruntime-web's WebAssembly back end, and check both."""

import argparse
import base64
import contextlib
import gzip
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import files
from benchmarks.answers import Answers
from benchmarks.engines import ONNX, OURS
from benchmarks.models import MODELS
from benchmarks.options import add_timing_options
from harness import cache
from harness.browser import chromium, served
from harness.cli import add_output_options, exit_on_child_error, progress, publish
from harness.machine import describe
from harness.markdown import table
from harness.process import run
from harness.timing import rounds

PEER, PEER_VERSION = "onnxruntime-web", "1.31.1"
_PEER_CODE = ("ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")
# V8 would start with its baseline compiler, and take many seconds to optimise all of the peer.
_OPTIMISED = "--no-liftoff"
_TURN_SECONDS = 0.2

Ask = Callable[..., Any]  # makes one of web.mjs's requests


@dataclass(frozen=True)
class Timing:
    first_ms: float
    median_ms: float
    is_right: bool

    def __str__(self) -> str:
        return f"{self.median_ms:.1f}{'' if self.is_right else ' (wrong)'}"


@dataclass(frozen=True)
class Row:
    model: str
    threads: int
    peer: Timing
    ours: Timing

    @property
    def speed_up(self) -> float:
        return self.peer.median_ms / self.ours.median_ms

    def cells(self, tiered: bool) -> list[object]:
        firsts = (f"{x.first_ms:.0f}" for x in (self.peer, self.ours) if tiered)
        return [self.model, self.peer, self.ours, f"{self.speed_up:.2f}", *firsts]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.web", description=__doc__)
    parser.add_argument("--host", choices=_HOSTS, default="chromium", help="(default: chromium)")
    parser.add_argument(
        "--models",
        nargs="+",
        choices=MODELS,
        default=list(MODELS)[:6],
        metavar="NAME",
        help=f"any of {', '.join(MODELS)} (default: the first six)",
    )
    parser.add_argument(
        "--tiered",
        action="store_true",
        help="let V8 optimise code as it gets hot, as it does for users, and show the first calls",
    )
    add_timing_options(parser, seconds=3)
    add_output_options(parser)
    options = parser.parse_args()
    with exit_on_child_error():
        peer = _installed_peer()
        rows = [row for name in options.models for row in _measure(name, peer, options)]

    engine = run(options.host, "--version").output.strip().splitlines()[-1]
    setup = describe("wasm32", ["castiron"])
    parts = [f"{setup} {PEER} {PEER_VERSION}, in {options.host} ({engine})."]
    for threads in options.threads:
        some = [row for row in rows if row.threads == threads]
        mean = statistics.geometric_mean(row.speed_up for row in some)
        header = ["model", PEER, OURS, "speed-up", *["its first call", "ours"] * options.tiered]
        cells = [row.cells(options.tiered) for row in some]
        cells.append(["geometric mean", "", "", f"{mean:.2f}", "", ""][: len(header)])
        parts += [f"Median milliseconds, with threads={threads}.", table(header, cells)]
    parts += ["Kilobytes that a page loads.", _sizes(options.models, peer)]
    publish(options, parts, vars(setup) | {"host": engine, "rows": rows})
    return not all(row.ours.is_right for row in rows)


def _installed_peer() -> Path:
    package = f"{PEER}@{PEER_VERSION}"
    install = partial(run, "npm", "install", "--ignore-scripts", package, "--prefix")
    return cache.fill(files.root() / package, install) / "node_modules" / PEER


def _measure(name: str, peer: Path, options: argparse.Namespace) -> Iterator[Row]:
    progress(f"{name}: converting")
    answers = files.answers(name)
    linked = {"peer": peer, OURS: files.web_folder(name), ONNX.file: files.peer_file(name, ONNX)}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(__file__).with_suffix(".mjs"), folder)
        answers.inputs[0].tofile(Path(folder, "input.bin"))
        for link, target in linked.items():
            Path(folder, link).symlink_to(target)
        start = partial(_HOSTS[options.host], Path(folder), [] if options.tiered else [_OPTIMISED])
        for threads in options.threads:
            progress(f"{name}: timing with threads={threads}")
            with start() as theirs, start() as ours:
                engines = {PEER: theirs, OURS: ours}
                row = Row(name, threads, *_race(engines, answers, threads, options.seconds))
            progress(f"{name}: {row.peer} ms against our {row.ours}")
            yield row


def _race(engines: dict[str, Ask], answers: Answers, threads: int, seconds: float) -> list[Timing]:
    [x] = answers.inputs
    firsts = {
        name: ask("load", name, str(x.dtype), x.shape, threads) for name, ask in engines.items()
    }
    times: dict[str, list[float]] = {name: [] for name in engines}
    for order in rounds(engines, 3, seconds):
        for name in order:
            times[name] += engines[name]("turn", _TURN_SECONDS)
    return [
        Timing(firsts[name], statistics.median(times[name]), _is_right(ask("results"), answers))
        for name, ask in engines.items()
    ]


def _is_right(results: list[str], answers: Answers) -> bool:
    pairs = zip(map(base64.b64decode, results), answers.outputs, strict=True)
    return answers.check([np.frombuffer(got, x.dtype).reshape(x.shape) for got, x in pairs])[0]


def _sizes(models: list[str], peer: Path) -> str:
    def row(title: str, code: list[Path], *weights: Path) -> list[object]:
        contents = [path.read_bytes() for path in code]
        sizes = [sum(map(len, contents)), sum(len(gzip.compress(x, 6)) for x in contents)]
        sizes += (path.stat().st_size for path in weights)
        return [title, *(f"{size / 1000:,.0f}" for size in sizes), "", ""][:5]

    rows = [row(PEER, [peer / "dist" / name for name in _PEER_CODE])]
    for name in models:
        folder = files.web_folder(name)
        code = [folder / "model.wasm", *folder.rglob("*.js")]  # the larger of the two builds
        rows.append(row(name, code, folder / "weights.bin", files.peer_file(name, ONNX)))
    return table(["", "code", "gzipped", "weights", "as ONNX"], rows)


@contextlib.contextmanager
def _in_node(folder: Path, flags: list[str]) -> Iterator[Ask]:
    command, pipe = ["node", *flags, folder / "web.mjs"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as node:

        def ask(*request: object) -> Any:
            print(json.dumps(request), file=node.stdin, flush=True)
            return json.loads(node.stdout.readline() or sys.exit("node has failed"))

        try:
            yield ask
        finally:
            node.kill()


@contextlib.contextmanager
def _in_chromium(folder: Path, flags: list[str]) -> Iterator[Ask]:
    script = 'return (await import("/web.mjs")).REQUESTS[arguments[0]](...arguments[1])'
    with served(folder) as url, chromium(f"--js-flags={' '.join(flags)}") as browser:
        browser.get(url)
        yield lambda name, *parameters: browser.execute_script(script, name, parameters)


_HOSTS = {"chromium": _in_chromium, "node": _in_node}

if __name__ == "__main__":
    sys.exit(main())
