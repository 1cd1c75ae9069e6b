"""What `inspect` and `verify` do with an ExecuTorch program."""

import argparse
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

from castiron._cli.terminal import say, say_table
from castiron._interop.pte import has_executorch, how_to_install, require_executorch, runtime
from castiron._interop.pte.contents import Method, read_contents
from castiron._runtime.array_files import read_array
from castiron._support.distribution import require_compiler
from castiron._support.errors import InputError, VerifyError
from castiron._support.units import quantity


def inspect(options: argparse.Namespace) -> None:
    contents = read_contents(options.file)
    operators, backends, unknown = None, None, f"ExecuTorch is not installed. {how_to_install()}"
    try:
        if has_executorch():
            operators, backends = runtime.lacking(contents.methods)
    except VerifyError as failure:
        unknown = str(failure).partition("\n")[0]
    if options.json:
        lacks = {"lacking_operators": operators, "lacking_backends": backends}
        print(json.dumps({"format": "pte", **asdict(contents), **lacks}, indent=2))
        return
    say(f"{options.file}: {quantity(contents.file_bytes, 'B')}, an ExecuTorch program")
    missing = [*(operators or ()), *(backends or ())]
    if operators is None:
        say(f"what the runtime lacks is not known: {unknown}")
    elif missing:
        say(f"the installed runtime lacks {', '.join(missing)}")
    else:
        say("the installed runtime has every operator and backend that it needs")
    if runtime.OUR_BACKEND in missing:
        say(f"castiron.executorch.load_backend() adds {runtime.OUR_BACKEND}")
    for method in contents.methods:
        _say_method(method, missing)


def verify(options: argparse.Namespace) -> dict[str, float] | None:
    """Each output's error, if there is a model to compare with."""
    methods = _chosen(read_contents(options.file).methods, options)
    for flag in ("threads", "device"):
        if getattr(options, flag) is not None:
            raise InputError(f"--{flag} is for a .iron file")
    if options.model is not None:
        open(options.model, "rb").close()  # a mistyped name should not wait for torch's import
    arrays = list(map(read_array, options.inputs))  # a .pte keeps no names, so no .npz
    require_executorch("Verifying a .pte")
    require_compiler("Verifying")
    from castiron._interop.pte import given

    if options.model is not None:
        return given.compare(options.file, methods[0], options.model, arrays, options.outputs)
    given.run_alone(options.file, methods, arrays)
    say(f"ExecuTorch's runtime loads and runs {', '.join(method.name for method in methods)}.")
    say("To compare its answers with PyTorch's, give the model's .pt2 too.")
    return None


def _chosen(methods: Sequence[Method], options: argparse.Namespace) -> Sequence[Method]:
    """A model or inputs are for one method. With neither, all are tried."""
    if not methods:
        raise InputError(f"{options.file} has no methods")
    if options.method is None and options.model is None and not options.inputs:
        return methods
    by_name = {method.name: method for method in methods}
    name = options.method or ("forward" if "forward" in by_name else methods[0].name)
    if name not in by_name:
        raise InputError(f"{options.file} has no method {name!r}; it has {', '.join(by_name)}")
    return [by_name[name]]


def _say_method(method: Method, missing: Collection[str]) -> None:
    say()
    say(f"method {method.name}: {quantity(method.planned_bytes, 'B')} of planned memory")
    rows: list[tuple[Any, ...]] = [
        (role, port, "", "")
        for role, ports in (("input", method.inputs), ("output", method.outputs))
        for port in ports
    ]
    for role, calls in (("delegate", method.delegates), ("operator", method.operators)):
        for name, count in calls.items():
            times = f"{count} call{'s' * (count != 1)}"
            rows.append((role, name, times, "lacking" if name in missing else ""))
    say_table(rows, indent=2)
