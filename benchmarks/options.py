"""The options that the benchmark commands share."""

import argparse
from collections.abc import Collection

from benchmarks.models import MODELS
from harness.cli import add_output_options
from harness.machine import cpu_count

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
    add_output_options(parser)
    return parser


def parse_models(command: str, description: str | None, models: Collection[str]) -> list[str]:
    """For a command that takes nothing but the names of models."""
    parser = argparse.ArgumentParser(f"python -m {command}", description=description)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(models)} (default: all)")
    chosen = parser.parse_args().models
    if unknown := [name for name in chosen if name not in models]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(models)}")
    return chosen or list(models)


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


def add_timing_options(parser: argparse.ArgumentParser, seconds: float) -> None:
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


def thread_count(text: str) -> int:
    if not 1 <= int(text) <= cpu_count():
        raise argparse.ArgumentTypeError(
            f"must be from 1 to {cpu_count()}, the CPUs that this process has"
        )
    return int(text)
