"""Measure what rounding the weights costs a language model in perplexity."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
from tokenizers import Tokenizer

import castiron
from benchmarks.language import in_worker
from benchmarks.language.compiled import CONTEXT, iron_file
from benchmarks.sources import model_folder
from harness.cli import exit_on_child_error, progress
from harness.machine import cpu_count
from harness.markdown import table
from harness.process import Worker, in_child

_MODELS = ["hf:HuggingFaceTB/SmolLM2-135M-Instruct", "hf:distilbert/distilgpt2"]
_PASSAGES, _PASSAGE_TOKENS = 5, 512  # three quarters of them are scored


@exit_on_child_error()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.language.rounding", description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS, help="hf:OWNER/NAME or a folder")
    rows = [[model, *_cells(model_folder(model))] for model in parser.parse_args().models]
    print(table(["model", "w8", "w4", "w4, with plain rounding"], rows))


def _cells(folder: Path) -> list[str]:
    tokens = passages(folder, None)
    with tempfile.TemporaryDirectory() as scratch:
        progress("w4: compiling with plain rounding")
        in_child(_compile_plainly, folder, plain := Path(scratch, "plain.iron"))
        files = iron_file(folder, "w8"), iron_file(folder, "w4"), plain
        loaders = [(in_worker.load_castiron, file, cpu_count()) for file in files]
        return [f"{perplexity(loader, tokens):.2f}" for loader in loaders]


def _compile_plainly(folder: Path, path: Path) -> None:
    with mock.patch("castiron._driver.quantising._fit_to_typical_calls"):
        castiron.compile(folder, quantize="w4", context=CONTEXT).save(path)


def passages(folder: Path, file: Path | None) -> np.ndarray:
    """One row for each passage."""
    from pydoc_data.topics import topics

    text = file.read_text() if file else " ".join(" ".join(topics.values()).split())
    count = _PASSAGES * _PASSAGE_TOKENS
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text[: 20 * count]).ids
    if len(tokens) < count:
        sys.exit(f"{file} has {len(tokens)} tokens, and {count} are needed")
    return np.array(tokens[:count], np.int64).reshape(_PASSAGES, -1)


def perplexity(loader: tuple[Callable[..., in_worker.Forward], ...], tokens: np.ndarray) -> float:
    with Worker() as worker:
        worker.call(in_worker.start, *loader)
        return worker.call(in_worker.perplexity, tokens)


if __name__ == "__main__":
    main()
