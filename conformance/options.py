"""The arguments that both suites take: which cases to run, and where verdicts are kept."""

import argparse
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).parent.parent


def add_arguments(parser: argparse.ArgumentParser, cases: str, examples: str) -> None:
    """`cases` is the suite's word for them."""
    parser.add_argument("names", nargs="*", help=f"{cases} to run, as {examples}")
    parser.add_argument(
        "--resume", action="store_true", help=f"run only {cases} that are new, wrong or crashed"
    )
    parser.add_argument(
        "--results", type=Path, default=ROOT / "build" / "conformance", help="where they are kept"
    )


def is_named(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])
