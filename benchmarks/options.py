"""The options and progress messages that the benchmark commands share."""

import argparse
import sys
from collections.abc import Collection

from benchmarks.models import MODELS

DEFAULT_MODELS = list(MODELS)[:6]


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
        help=f"any of {', '.join(models)} (default: {default})",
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
    parser.add_argument(
        "--reuse",
        action="store_true",
        help="keep castiron's compiled files, and use them again until its source changes",
    )


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
