"""The options, progress messages and output that the benchmark commands share."""

import argparse
import os
import sys
from collections.abc import Collection
from pathlib import Path

from benchmarks.models import MODELS

DEFAULT_MODELS = list(MODELS)


def common_parser(
    command: str,
    description: str | None,
    models: Collection[str] = MODELS,
    default_models: list[str] | None = DEFAULT_MODELS,
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {command}", description=description)
    default = " ".join(default_models) if default_models else "those that suit the precision"
    parser.add_argument(
        "--models",
        nargs="+",
        choices=models,
        default=default_models,
        metavar="NAME",
        help=f"any of {', '.join(models)} "
        f"(default: {'all' if default_models == list(models) else default})",
    )
    parser.add_argument("--target", default="native", help="castiron's target (default: native)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of Markdown")
    return parser


def add_engine_options(parser: argparse.ArgumentParser, engines: Collection[str]) -> None:
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=engines,
        metavar="NAME",
        help=f"any of {', '.join(engines)} (default: all that are compared at the precision)",
    )
    add_reuse_option(parser)


def add_reuse_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reuse",
        action="store_true",
        help="keep castiron's compiled files, and use them again until its source changes",
    )


def add_race_options(parser: argparse.ArgumentParser, seconds: float) -> None:
    parser.add_argument(
        "--threads",
        nargs="+",
        type=thread_count,
        default=[1, 2][: cpu_count()],
        metavar="N",
        help="thread counts (default: 1 2)",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=seconds,
        help=f"time to share for each model and thread count (default: {seconds})",
    )


def add_save_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", type=_new_file, metavar="FILE", help="also write the JSON here")


def cpu_count() -> int:
    return len(os.sched_getaffinity(0))


def thread_count(text: str) -> int:
    if not 1 <= int(text) <= cpu_count():
        raise argparse.ArgumentTypeError(
            f"must be from 1 to {cpu_count()}, the CPUs that this process has"
        )
    return int(text)


def publish(options: argparse.Namespace, markdown: str, as_json: str) -> None:
    print(as_json if options.json else markdown, flush=True)
    if options.save:
        options.save.write_text(f"{as_json}\n")


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _new_file(text: str) -> Path:
    """Refuse now what would fail after the long run."""
    path = Path(text)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return path
