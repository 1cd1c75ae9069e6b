"""Race `castiron serve` against llama.cpp's server, with several clients that stream chats."""

import argparse
import itertools
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.engines import OURS
from benchmarks.language import llama_cpp
from benchmarks.language.compiled import CONTEXT, iron_file
from benchmarks.server import llama_server, servers
from benchmarks.sources import model_folder
from harness import machine
from harness.cli import add_output_options, exit_on_child_error, progress, publish
from harness.markdown import table
from harness.timing import rounds

_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
_SCHEMES = {"w4": "Q4_0", "w8": "Q8_0"}
_VECTORS = {"avx2": "AVX2", "avx512f": "AVX512", "avx512_vnni": "AVX512_VNNI"}
_PROMPT_WORDS = 24
# Both servers sample alike, and the bias keeps the model from ending its answer.
_SETTINGS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0, "logit_bias": {"2": -100}}


@dataclass(frozen=True)
class Result:
    engine: str
    clients: int
    tokens_per_second: float  # made, by all clients together
    first_token_seconds: float  # the median


@exit_on_child_error()
def main() -> None:
    options = _parse()
    folder = model_folder(_MODEL)
    progress("preparing llama.cpp's kernels and files, unless they are cached")
    environment = llama_cpp.ENVIRONMENT | (llama_server.native_kernels() if options.native else {})
    pairs = []
    with tempfile.TemporaryDirectory() as scratch:
        for scheme in options.schemes:
            iron = getattr(options, scheme) or iron_file(folder, scheme)
            gguf = llama_server.model_file(options.llama_server, folder, _SCHEMES[scheme])
            pairs += _race(options, scheme, iron, gguf, environment, Path(scratch))
    setup = machine.describe("native", [OURS])
    record = {"rows": [result for pair in pairs for result in pair]}
    publish(options, [setup, _markdown(pairs)], vars(setup) | record)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.server", description=__doc__)
    add = parser.add_argument
    found = shutil.which("llama-server")
    add("--llama-server", type=Path, default=found, required=not found, metavar="PROGRAM")
    add("--native", action="store_true", help="give conda-forge's build kernels for this CPU")
    add("--schemes", nargs="+", choices=_SCHEMES, default=list(_SCHEMES))
    for scheme in _SCHEMES:
        add(f"--{scheme}", type=Path, metavar="LLM.iron", help="use this file, and compile none")
    add("--clients", nargs="+", type=int, default=[1, 8], help="default: 1 8")
    add("--tokens", type=int, default=128, help="in each answer (default: 128)")
    add("--threads", type=int, default=2, help="default: 2")
    add("--rounds", type=int, default=3, help="timed turns for each server (default: 3)")
    add_output_options(parser)
    return parser.parse_args()


def _race(
    options: argparse.Namespace,
    scheme: str,
    iron: Path,
    gguf: Path,
    environment: dict[str, str],
    scratch: Path,
) -> list[tuple[Result, Result]]:
    """For each count of clients, each engine's best turn, and for llama.cpp its best setting."""
    slots = max(options.clients)
    shared = ["--threads", options.threads, "--parallel", slots]
    peer = [options.llama_server, "--model", gguf, "--ctx-size", CONTEXT * slots]
    names, log = (f"{OURS} {scheme}", f"llama.cpp {_SCHEMES[scheme]}"), scratch / "llama.log"
    commands: list[tuple[str, list[object], dict[str, Any]]]
    commands = [(names[0], servers.castiron(f"model={iron}", *shared), {})] + [
        (names[1], [*peer, *shared, *setting], {"environment": environment, "log": log})
        for setting in llama_server.SETTINGS
    ]
    results = []
    with ExitStack() as stack:
        ports = [(x, stack.enter_context(servers.running(y, **z))[1]) for x, y, z in commands]
        _check_vectors(log.read_text(errors="replace"))
        for name, port in ports:
            _take_turn(name, port, ["Hi"] * slots, 4)
        passages = _passages()
        for count in options.clients:
            for order in rounds(ports, options.rounds):
                prompts = list(itertools.islice(passages, count))
                for name, port in order:
                    results.append(result := _take_turn(name, port, prompts, options.tokens))
                    progress(f"{name}, {count} at once: {result.tokens_per_second:.0f} tokens/s")

    def best(name: str, count: int) -> Result:
        own = (x for x in results if (x.engine, x.clients) == (name, count))
        return max(own, key=lambda x: x.tokens_per_second)

    return [(best(names[0], count), best(names[1], count)) for count in options.clients]


def _check_vectors(log: str) -> None:
    """A build for older CPUs would be an unfair rival."""
    flags = Path("/proc/cpuinfo").read_text().split()
    for flag, name in _VECTORS.items():
        if flag in flags and f"{name} = 1" not in log:
            sys.exit(f"This llama-server does not use {name}. Give another build, or --native")


def _passages() -> Iterator[str]:
    """No two are alike, so a cache holds only the start of the template."""
    from pydoc_data.topics import topics

    words = " ".join(topics.values()).split()
    for start in range(0, len(words), _PROMPT_WORDS):
        yield " ".join(words[start : start + _PROMPT_WORDS]) + "\nExplain this."


def _take_turn(name: str, port: int, prompts: Sequence[str], tokens: int) -> Result:
    start = time.perf_counter()

    def chat(prompt: str) -> tuple[int, float]:
        body = {"model": "model", "messages": [{"role": "user", "content": prompt}], **_SETTINGS}
        body |= {"max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
        first = 0.0
        chunk: Any = None
        with servers.connect(port) as connection:
            for line in servers.post(connection, servers.CHAT, body):
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if not first and any(x["delta"].get("content") for x in chunk["choices"]):
                        first = time.perf_counter() - start
        return chunk["usage"]["completion_tokens"], first

    with ThreadPoolExecutor(len(prompts)) as pool:
        counts, firsts = zip(*pool.map(chat, prompts), strict=True)
    speed = sum(counts) / (time.perf_counter() - start)
    return Result(name, len(prompts), speed, statistics.median(firsts))


def _markdown(pairs: list[tuple[Result, Result]]) -> str:
    rows = []
    for ours, theirs in pairs:
        rows += [
            [x.engine, x.clients, f"{x.tokens_per_second:.0f}", f"{x.first_token_seconds:.2f}"]
            for x in (ours, theirs)
        ]
        rows.append(["ratio", "", f"{ours.tokens_per_second / theirs.tokens_per_second:.2f}", ""])
    return table(["", "clients", "tokens/s", "first token, s"], rows)


if __name__ == "__main__":
    main()
