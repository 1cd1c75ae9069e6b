"""The options and progress messages that the benchmark commands share."""

import argparse
import sys

from benchmarks.models import MODELS

_DEFAULT_MODELS = list(MODELS)[:6]


def common_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {command}", description=description)
    parser.add_argument(
        "--models",
        nargs="+",
        choices=MODELS,
        default=_DEFAULT_MODELS,
        metavar="NAME",
        help=f"any of {', '.join(MODELS)} (default: the first {len(_DEFAULT_MODELS)})",
    )
    parser.add_argument("--target", default="native", help="castiron's target (default: native)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of Markdown")
    return parser


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
