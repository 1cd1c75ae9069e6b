"""Compare castiron with faster-whisper and whisper.cpp: whole transcriptions, and word errors."""

import argparse
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, chdir
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import OURS
from benchmarks.language.llama_cpp import ENVIRONMENT
from benchmarks.sources import model_folder
from benchmarks.speech import in_worker, whisper_cpp
from castiron.speech._audio import read_audio
from harness import cache, machine
from harness.cli import add_output_options, exit_on_child_error, progress, publish
from harness.markdown import table
from harness.process import Worker, in_child, run
from harness.timing import rounds

_MODELS = ["hf:openai/whisper-tiny", "hf:openai/whisper-base"]
_PASSAGE = Path(__file__).with_name("passage.txt")
_SPEAK = Path(__file__).parents[2] / "examples/speak.py"
_FASTER, _CPP = "faster-whisper", "whisper.cpp"
# castiron's scheme, CTranslate2's type, and whisper.cpp's, which aborts on a file in float32.
_PRECISIONS = {"float32": (None, "float32", "f16"), "8-bit": ("int8-dynamic", "int8", "q8_0")}
_OUT_OF_THE_RACE = 1.5  # times the fastest peer's seconds

_Loader = tuple[Any, ...]  # a function of `in_worker`, and its arguments after the threads


@dataclass
class Row:
    """Each engine's best seconds, and its word errors."""

    model: str
    precision: str
    threads: int
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, int] = field(default_factory=dict)

    @property
    def fastest_peer(self) -> float:
        return min(seconds for engine, seconds in self.seconds.items() if engine != OURS)


@exit_on_child_error()
def main() -> None:
    options = _parse()
    words = _words((options.text or _PASSAGE).read_text())
    samples = read_audio(options.audio or _spoken(options.text or _PASSAGE), 16000)
    rows = []
    for model in options.models:
        folder = model_folder(model)
        for precision in options.precisions:
            progress(f"{model}, {precision}: making each engine's file, unless it is cached")
            loaders = _loaders(folder, precision, options.file)
            for threads in options.threads:
                progress(f"{model}, {precision}: timing on {threads} of this machine's cores")
                rows.append(Row(Path(model).name, precision, threads))
                _race(rows[-1], loaders, samples, words, options.rounds)
    setup = machine.describe("native", [OURS])
    setup.versions.update({name: metadata.version(name) for name in (_FASTER, "ctranslate2")})
    setup.versions.update([whisper_cpp.PACKAGE.split("==")])
    title = f"Seconds, and word errors, for {len(samples) / 16000:.0f} s and {len(words)} words."
    publish(options, [setup, title, _markdown(rows)], vars(setup) | {"rows": rows})


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speech", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=_MODELS, help="each hf:OWNER/NAME or a folder")
    add("--precisions", nargs="+", choices=_PRECISIONS, default=list(_PRECISIONS))
    add("--threads", nargs="*", type=int, default=[1, 2], help="none only makes the files")
    add("--rounds", type=int, default=5, help="timed turns for each engine (default: 5)")
    add("--text", type=Path, help="what is said, in English (default: a passage of a minute)")
    add("--audio", type=Path, help="a recording of it (default: a Piper voice reads it)")
    add("--file", type=Path, metavar="MODEL.iron", help="for one model and precision; compile none")
    add_output_options(parser)
    options = parser.parse_args()
    if options.file and len(options.models) * len(options.precisions) > 1:
        parser.error("--file needs one of --models, and one of --precisions")
    return options


def _spoken(text: Path) -> Path:
    def speak(scratch: Path) -> None:
        with chdir(scratch):
            run(sys.executable, _SPEAK, words)

    words = text.read_text()
    return _cached(f"spoken-{cache.digest(words)}", speak) / "speech.wav"


def _loaders(folder: Path, precision: str, file: Path | None) -> list[tuple[str, _Loader]]:
    scheme, compute_type, ggml_type = _PRECISIONS[precision]

    def compile_model(scratch: Path) -> None:
        flags = ["-o", scratch / "model.iron", *(["--quantize", scheme] if scheme else [])]
        run(sys.executable, "-m", "castiron", "compile", folder, *flags)

    name = cache.digest(folder.resolve(), scheme, machine.cpu_name(), cache.source_digest())
    file = file or _cached(f"castiron-{name}", compile_model) / "model.iron"
    name = cache.digest(folder.resolve(), metadata.version("ctranslate2"))
    converted = _cached(f"ctranslate2-{name}", lambda to: in_child(_to_ctranslate2, folder, to))
    cpp = (whisper_cpp.tools() / "shim.so", whisper_cpp.model_files(folder)[ggml_type])
    return [
        (OURS, (in_worker.load_castiron, file)),
        (_FASTER, (in_worker.load_faster_whisper, converted, compute_type)),
        *((_CPP, (in_worker.load_whisper_cpp, *cpp, flash)) for flash in (True, False)),
    ]


def _to_ctranslate2(folder: Path, to: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    files = ["tokenizer.json", "preprocessor_config.json"]
    TransformersConverter(str(folder), copy_files=files).convert(str(to), force=True)


def _race(
    row: Row, loaders: list[tuple[str, _Loader]], samples: np.ndarray, words: list[str], count: int
) -> None:
    """The best turn counts, since other work on the machine slows the peers' threads most."""
    with ExitStack() as stack:
        cpus, running = machine.pick_cpus(row.threads), []
        for engine, (load, *arguments) in loaders:
            worker = stack.enter_context(Worker(cpus=cpus, environment=ENVIRONMENT))
            worker.call(in_worker.start, load, row.threads, *arguments)
            running.append((engine, worker, []))
        for order in rounds(running, count):
            for engine, worker, times in order:
                if times and engine != OURS and min(times) > _OUT_OF_THE_RACE * row.fastest_peer:
                    continue
                seconds, text = worker.call(in_worker.take_turn, samples)
                times.append(seconds)
                if seconds < row.seconds.get(engine, np.inf):
                    row.seconds[engine] = seconds
                    row.errors[engine] = _word_errors(_words(text), words)


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def _word_errors(heard: list[str], said: list[str]) -> int:
    """The fewest words to put in, take out or change."""
    costs = list(range(len(said) + 1))
    for word in heard:
        before, costs = costs, [costs[0] + 1]
        for at, other in enumerate(said):
            costs.append(min(before[at] + (word != other), before[at + 1] + 1, costs[at] + 1))
    return costs[-1]


def _markdown(rows: list[Row]) -> str:
    engines, lines = (_FASTER, _CPP, OURS), []
    for row in rows:
        cells = [f"{row.seconds[each]:.2f}, {row.errors[each]}" for each in engines]
        speed_up = f"{row.fastest_peer / row.seconds[OURS]:.2f}x"
        lines.append([row.model, row.precision, str(row.threads), *cells, speed_up])
    return table(["model", "precision", "threads", *engines, "speed-up"], lines)


def _cached(name: str, write: Callable[[Path], object]) -> Path:
    return cache.fill(cache.root("benchmarks") / "speech" / name, write)


if __name__ == "__main__":
    main()
