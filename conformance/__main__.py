"""Runs PyTorch's OpInfo samples through castiron. It fails if any entry is wrong or crashes."""

import argparse
import gc
import sys

import torch
from torch.testing._internal.common_methods_invocations import op_db

from castiron._backends.cuda import emulator
from conformance.check import check_entry
from conformance.exclusions import reason_to_exclude
from conformance.options import ROOT, add_arguments, is_named
from conformance.report import DTYPES, page, totals
from conformance.verdicts import FAULTS, Verdict, run

_ENTRIES = {entry.full_name: entry for entry in op_db}


def main() -> int:
    options = (parser := _parser()).parse_args()
    for dtype in options.dtype or ():
        if not isinstance(getattr(torch, dtype, None), torch.dtype):
            parser.error(f"torch has no dtype {dtype!r}")
    chosen = [
        (name, dtype)
        for dtype in options.dtype or DTYPES
        for name, entry in _ENTRIES.items()
        if not reason_to_exclude(name) and entry.supports_dtype(getattr(torch, dtype), "cpu")
        if is_named(name, options.names)
    ]
    if not chosen:
        parser.error("no entry that is not excluded has such a name and dtype")

    gc.freeze()  # or each full collection would walk all of the samples' definitions
    is_emulated = options.target == "cuda"
    results = options.results / "cuda" if is_emulated else options.results
    verdicts = run(_check_emulated if is_emulated else _check, chosen, results, options.resume)
    print(totals(verdicts))
    if not (options.names or options.dtype or is_emulated):
        (ROOT / "docs" / "operators.md").write_text(page(verdicts, _ENTRIES))
    return any(verdict.outcome in FAULTS for verdict in verdicts.values())


def _check(name: str, dtype: str) -> Verdict:
    return check_entry(_ENTRIES[name], getattr(torch, dtype))


def _check_emulated(name: str, dtype: str) -> Verdict:
    with emulator.running():
        return check_entry(_ENTRIES[name], getattr(torch, dtype), "cuda")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m conformance",
        description=__doc__,
        epilog="A native run of every entry in the default dtypes writes docs/operators.md.",
    )
    add_arguments(parser, "entries", "'topk' or 'nn.functional.*'")
    parser.add_argument(
        "--dtype", action="append", help=f"a dtype to run, in place of {', '.join(DTYPES)}"
    )
    parser.add_argument(
        "--target", choices=("native", "cuda"), default="native", help="cuda runs in the emulator"
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
