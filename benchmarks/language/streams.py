"""Time one stream of text against several at once, through `generate`."""

import argparse
import itertools
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import castiron
from benchmarks.language.compiled import iron_file
from benchmarks.sources import model_folder
from harness.cli import exit_on_child_error
from harness.markdown import table
from harness.timing import rounds

_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
_SCHEMES = ("float32", "w8", "w4")


@exit_on_child_error()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.language.streams", description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="LLM.iron", help=f"default: compile {_MODEL}")
    add("--streams", type=int, default=8, help="default: 8")
    add("--prompt", type=int, default=32, help="tokens in each prompt (default: 32)")
    add("--tokens", type=int, default=128, help="tokens in each answer (default: 128)")
    add("--temperature", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    add("--threads", type=int, help="default: the physical cores")
    add("--rounds", type=int, default=3, help="default: 3")
    options = parser.parse_args()
    files = options.files or [iron_file(model_folder(_MODEL), scheme) for scheme in _SCHEMES]
    rows = [_row(file, options) for file in files]
    many = options.streams
    header = ["", "1 stream", f"{many} interleaved", "ratio", f"{many} on threads", "ratio"]
    print(table(header, rows))


def _row(file: Path, options: argparse.Namespace) -> list[str]:
    """Tokens a second, from each way's best round. Every way must give a stream the same tokens."""
    model = castiron.llm.load(file, options.threads)
    ways = [(_interleaved, 1), (_interleaved, options.streams), (_on_threads, options.streams)]
    best, made = [0.0] * len(ways), {}
    for order in rounds(enumerate(ways), options.rounds):
        for way, (read, count) in order:
            streams = [_open(model, number, options) for number in range(count)]
            best[way] = max(best[way], _speed(read, streams))
            for number, stream in enumerate(streams):
                if made.setdefault(number, stream.tokens) != stream.tokens:
                    sys.exit(f"{file}: stream {number} gave other tokens in another batch")
    one, *others = best
    return [file.stem, f"{one:.0f}", *(x for n in others for x in (f"{n:.0f}", f"{n / one:.2f}"))]


def _open(model: Any, number: int, options: argparse.Namespace) -> Any:
    from pydoc_data.topics import topics

    text = sorted(topics.values(), key=len, reverse=True)[number]
    return model.generate(
        model.encode(" ".join(text.split()[: options.prompt]))[: options.prompt],
        max_tokens=options.tokens,
        temperature=options.temperature,
        top_p=0.95,
        seed=number,
        eos_token_id=None,
    )


def _speed(read: Callable[[list[Any]], None], streams: list[Any]) -> float:
    """From when each has its first piece, so that the prompts do not count."""
    for stream in streams:
        next(stream)
    before, start = sum(len(stream.tokens) for stream in streams), time.perf_counter()
    read(streams)
    return (sum(len(stream.tokens) for stream in streams) - before) / (time.perf_counter() - start)


def _interleaved(streams: list[Any]) -> None:
    list(itertools.zip_longest(*streams))


def _on_threads(streams: list[Any]) -> None:
    with ThreadPoolExecutor(len(streams)) as pool:
        list(pool.map(list, streams))


if __name__ == "__main__":
    main()
