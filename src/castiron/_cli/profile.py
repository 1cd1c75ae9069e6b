"""Show the time, speed and share of each layer and module, measured here or on a device."""

import argparse
import json
import os

from castiron._cli.inputs import INPUTS_HELP, read_call
from castiron._cli.options import (
    add_program_arguments,
    check_output,
    duration,
    made_up_inputs,
    open_program,
    read_file,
)
from castiron._cli.reports.page import page
from castiron._cli.reports.report import Report, summarise
from castiron._cli.reports.times import Times, file_hash, measure, read_times
from castiron._cli.reports.trace import trace
from castiron._cli.terminal import say, say_table
from castiron._runtime.opened import OpenedMethod, open_method
from castiron._support.atomic_file import atomic_file
from castiron._support.errors import InputError

_SECONDS = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(
        parser, f"{INPUTS_HELP} (default: random floats, and ones, at the largest sizes)"
    )
    parser.add_argument(
        "--seconds", type=duration, metavar="S", help=f"how long to time (default: {_SECONDS:g})"
    )
    parser.add_argument(
        "--times", metavar="FILE", help="run nothing, and report what castiron-run --profile wrote"
    )
    parser.add_argument("--html", metavar="FILE", help="write a page with graph, times and arena")
    parser.add_argument("--trace", metavar="FILE", help="write a trace that Perfetto opens")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def execute(options: argparse.Namespace) -> None:
    outputs = [path for path in (options.html, options.trace) if path is not None]
    for path in outputs:
        check_output(path, filter(None, [options.file, options.times, *options.inputs]))
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise InputError(f"{options.html}: --html and --trace each need a file of their own")

    opened, times = _measured(options) if options.times is None else _recorded(options)
    report = summarise(opened, times)
    if options.html is not None:
        with atomic_file(options.html) as file:
            file.write(page(os.path.basename(options.file), opened, report))
    if options.trace is not None:
        with atomic_file(options.trace) as file:
            file.write(trace(report))
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _say_report(report, is_on_gpu=opened.build.gpu is not None)


def _measured(options: argparse.Namespace) -> tuple[OpenedMethod, Times]:
    program = open_program(options)
    opened = open_method(program)
    method = opened.method
    inputs = read_call(options.inputs, program) if options.inputs else made_up_inputs(method)
    seconds = _SECONDS if options.seconds is None else options.seconds
    return opened, measure(program, inputs, seconds)


def _recorded(options: argparse.Namespace) -> tuple[OpenedMethod, Times]:
    if options.inputs or {options.method, options.threads, options.device, options.seconds} != {
        None
    }:
        raise InputError(
            "--times runs nothing, so it takes no inputs, method, threads, device or seconds"
        )
    file = read_file(options.file)
    return read_times(options.times, file.bundle, file_hash(file.contents))


def _say_report(report: Report, is_on_gpu: bool) -> None:
    heads = ("ms", "share", "GFLOPS")
    layers = (
        (x["step"], *_cost(x), x["module"], x["source"], " ".join(x["operators"]), x["kernel"])
        for x in report["layers"]
    )
    say_table(
        [("step", *heads, "module", "source", "operators", "kernel"), *layers], right=range(4)
    )
    if report["modules"]:
        say()
        modules = ((len(x["steps"]), *_cost(x), x["module"]) for x in report["modules"])
        say_table([("steps", *heads, "module"), *modules], right=range(4))
    say()
    speed = f", {report['gflops']:.1f} GFLOPS" if report["gflops"] else ""
    say(
        f"{report['method']} for {report['target']}, threads: {report['threads']}, "
        f"runs: {report['runs']}. One call takes {report['ms']:.3f} ms{speed}."
    )
    if is_on_gpu:
        say("Kernels were timed one by one, and step 0 has the copies. A plain call takes less.")
    if not report["at_largest_sizes"]:
        say("GFLOPS are shown only for inputs that are known to have their largest sizes.")


def _cost(part: Report) -> tuple[str, str, str]:
    speed = f"{part['gflops']:.1f}" if part["gflops"] else ""
    return f"{part['ms']:.3f}", f"{part['share']:.1%}", speed
