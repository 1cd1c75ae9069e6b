"""Compare castiron with llama.cpp on one language model: speed, file size and perplexity."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import OURS
from benchmarks.language import in_worker, llama_cpp
from benchmarks.language.compiled import CONTEXT, iron_file
from benchmarks.language.rounding import passages, perplexity
from benchmarks.sources import model_folder
from harness import machine
from harness.cli import add_output_options, exit_on_child_error, progress, publish
from harness.markdown import table
from harness.process import Worker
from harness.timing import rounds

_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
_PEER = "llama.cpp"
_SCHEMES = {"w4": "Q4_0", "w8": "Q8_0"}


@dataclass
class Result:
    """One engine's file. Speeds are in tokens a second, by the count of threads."""

    engine: str
    scheme: str
    file_bytes: int
    perplexity: float | None = None
    prefill: dict[int, float] = field(default_factory=dict)
    decode: dict[int, float] = field(default_factory=dict)


@exit_on_child_error()
def main() -> None:
    options = _parse()
    folder = model_folder(options.model)
    tokens = passages(folder, options.text)
    pairs = [_compare(options, scheme, folder, tokens) for scheme in options.schemes]
    setup = machine.describe("native", [OURS])
    setup.versions["llama-cpp-python"] = llama_cpp.PACKAGE.partition("==")[2]
    record = {"model": options.model, "rows": [result for pair in pairs for result in pair]}
    publish(options, [setup, _markdown(pairs)], vars(setup) | record)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.language", description=__doc__)
    add = parser.add_argument
    add("--model", default=_MODEL, help=f"hf:OWNER/NAME or a folder (default: {_MODEL})")
    add("--schemes", nargs="+", choices=_SCHEMES, default=list(_SCHEMES))
    for scheme in _SCHEMES:
        add(f"--{scheme}", type=Path, metavar="LLM.iron", help="use this file, and compile none")
    add("--threads", nargs="*", type=int, default=[1, 2], help="none skips the timing")
    add("--rounds", type=int, default=5, help="timed turns for each engine (default: 5)")
    add("--text", type=Path, help="for perplexity (default: the start of Python's help topics)")
    add("--no-perplexity", action="store_false", dest="perplexity")
    add_output_options(parser)
    return parser.parse_args()


def _compare(
    options: argparse.Namespace, scheme: str, folder: Path, tokens: np.ndarray
) -> tuple[Result, Result]:
    iron = getattr(options, scheme) or iron_file(folder, scheme)
    progress(f"{_SCHEMES[scheme]}: building {_PEER} and its file, unless they are cached")
    shim, gguf = llama_cpp.library(), llama_cpp.model_file(folder, _SCHEMES[scheme])
    ours = Result(OURS, scheme, iron.stat().st_size)
    theirs = Result(_PEER, _SCHEMES[scheme], gguf.stat().st_size)

    def loaders(threads: int) -> list[tuple[Result, tuple[Any, ...]]]:
        peer = (in_worker.load_llama_cpp, shim, gguf, threads, CONTEXT)
        settings = [(theirs, (*peer, *setting)) for setting in llama_cpp.SETTINGS]
        return [(ours, (in_worker.load_castiron, iron, threads)), *settings]

    if options.perplexity:
        progress(f"{scheme}: perplexity")
        (_, our_loader), (_, their_loader), _ = loaders(1)
        ours.perplexity = perplexity(our_loader, tokens)
        theirs.perplexity = llama_cpp.cached_figure(
            lambda: perplexity(their_loader, tokens),
            in_worker.perplexity,
            shim,
            gguf,
            tokens.tolist(),
        )
    for threads in options.threads:
        progress(f"{scheme}: timing on {threads} of this machine's cores")
        for result, prefill, decode in _measure(loaders(threads), threads, tokens, options.rounds):
            # Each of llama.cpp's two figures comes from the setting that is best for it.
            result.prefill[threads] = max(prefill, result.prefill.get(threads, 0))
            result.decode[threads] = max(decode, result.decode.get(threads, 0))
    return ours, theirs


def _measure(
    loaders: list[tuple[Result, tuple[Any, ...]]], threads: int, tokens: np.ndarray, count: int
) -> Iterator[tuple[Result, float, float]]:
    """Each loader's best speeds. The first round only warms up.

    llama.cpp's threads wait for each other at every operator, so other work on the machine slows
    it far more than castiron, and a median would count that.
    """
    with ExitStack() as stack:
        cpus, running = machine.pick_cpus(threads), []
        for result, loader in loaders:
            environment = llama_cpp.ENVIRONMENT if result.engine == _PEER else None
            worker = stack.enter_context(Worker(cpus=cpus, environment=environment))
            worker.call(in_worker.start, *loader)
            running.append((result, worker, []))
        for order in rounds(running, 1 + count):
            for _, worker, times in order:
                times.append(worker.call(in_worker.take_turn, tokens.ravel()))
    for result, _, times in running:
        prefill, decode = map(min, zip(*times[1:], strict=True))
        yield result, in_worker.PROMPT / prefill, in_worker.GENERATED / decode


def _markdown(pairs: list[tuple[Result, Result]]) -> str:
    def figures(result: Result) -> dict[str, tuple[float, int]]:
        """Each with its count of decimals."""
        found = {"file, MB": (result.file_bytes / 1e6, 1)}
        if result.perplexity:
            found["perplexity"] = (result.perplexity, 3)
        for phase, speeds in (("prefill", result.prefill), ("decode", result.decode)):
            found |= {f"{phase} on {n}, tokens/s": (speed, 0) for n, speed in speeds.items()}
        return found

    rows = []
    for pair in pairs:
        ours, theirs = (figures(result).values() for result in pair)
        for result, own in zip(pair, (ours, theirs), strict=True):
            rows.append([f"{result.engine} {result.scheme}", *(f"{x:.{n}f}" for x, n in own)])
        rows.append(
            ["ratio", *(f"{a / b:.3f}" for (a, _), (b, _) in zip(ours, theirs, strict=True))]
        )
    return table(["", *figures(pairs[0][0])], rows)


if __name__ == "__main__":
    main()
