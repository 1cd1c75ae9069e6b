"""Compile a model into a .iron file, and check its answers against PyTorch's."""

import argparse
import re
import sys
from typing import Any

import castiron
from castiron._cli.options import check_output
from castiron._cli.terminal import printable
from castiron._frontends.kinds import Kind, kind_of
from castiron._quantise.recipe import PRECISIONS, SCHEMES
from castiron._runtime.array_files import read_array
from castiron._support.errors import InputError
from castiron._support.hub import is_hub_source
from castiron._support.notes import holding_summaries
from castiron.llm._contents import CACHE_TYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--delegate",
        action="append",
        default=[],
        metavar="NAME[=JSON]",
        help='let a backend run what it accepts, as onnxruntime or xnnpack={"dry_run":true}',
    )
    parser.add_argument("-o", "--output", metavar="OUT.iron", required=True)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="MODEL",
        help="a .pt2 or TorchScript file, whose loading can run its author's code; an ONNX file; "
        "an Ultralytics checkpoint; or a model of the Hub, as hf:OWNER/NAME or its folder",
    )
    parser.add_argument(
        "--example",
        action="append",
        metavar="X.npy",
        help="an example input, which TorchScript needs; repeat it for each, in order",
    )
    parser.add_argument(
        "--dim",
        action="append",
        type=_dimension,
        metavar="NAME=MIN..MAX",
        help="the sizes of an ONNX model's open dimension, of an Ultralytics model's batch, height "
        "or width, or of a Hub image model's batch, as batch=1..8, batch=1, or in steps as "
        "height=32..640:32; repeat it for each",
    )
    parser.add_argument(
        "--target",
        action="append",
        metavar="T",
        help="as x86_64-v3 or cuda; repeat it to put several in one file (default: native)",
    )
    parser.add_argument(
        "--outputs", action="append", metavar="NAME", help="keep only this result; may be repeated"
    )
    parser.add_argument("--quantize", choices=SCHEMES, help="use integer weights and kernels")
    parser.add_argument(
        "--calibration",
        metavar="DATA",
        help="typical inputs, for int8 and 16a4w: a .npz, or a folder of images for a model "
        "that knows its preprocessing",
    )
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    parser.add_argument(
        "--keep-float",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATH",
        help="modules that stay in float32",
    )
    parser.add_argument(
        "--context",
        type=int,
        metavar="N",
        help="the tokens that a language model's cache holds (default: up to 2048), or that an "
        "embedding model reads (default: its own limit)",
    )
    parser.add_argument(
        "--cache",
        choices=CACHE_TYPES,
        help="the type of that cache (default: float16 if quantised, else float32)",
    )
    parser.add_argument(
        "--strict-math", action="store_true", help="use no Winograd, and keep denormals"
    )
    parser.add_argument(
        "--no-verify", action="store_false", dest="verify", help="skip the check against PyTorch"
    )
    parser.add_argument(
        "--strip", action="store_true", help="leave module names and source lines out"
    )


def _dimension(text: str) -> tuple[str, range]:
    if found := re.fullmatch(r"(.+)=(\d{1,9})(?:\.\.(\d{1,9})(?::([1-9]\d{0,8}))?)?", text):
        name, least, most, step = found.groups()
        if sizes := range(int(least), int(most or least) + 1, int(step or 1)):
            return name, sizes
    raise argparse.ArgumentTypeError(
        f"needs a name and its least and greatest size, as batch=1..8 or batch=1; got {text!r}"
    )


def execute(options: argparse.Namespace) -> None:
    if not is_hub_source(options.source):
        open(options.source, "rb").close()  # a mistyped name should not wait for torch's import
    inputs = [options.source, *(options.example or ()), options.calibration]
    check_output(options.output, filter(None, inputs))
    with holding_summaries() as summaries:
        program = castiron.compile(**compile_options(options), delegates=options.delegate)
    program.save(options.output)
    for summary in summaries:
        print(printable(f"{options.output}: {summary}"), file=sys.stderr)


def compile_options(options: argparse.Namespace) -> dict[str, Any]:
    if options.dim and kind_of(options.source) not in (Kind.HUB, Kind.ONNX, Kind.ULTRALYTICS):
        raise InputError(
            "--dim is for an ONNX or Ultralytics model, or an image model of the Hub. Others get "
            "their dynamic sizes when exported"
        )
    return {
        "source": options.source,
        "args": options.example and tuple(map(read_array, options.example)),
        "dynamic_shapes": options.dim and dict(options.dim),
        "outputs": options.outputs,
        "target": options.target or "native",
        "precision": options.precision,
        "quantize": options.quantize,
        "calibration": options.calibration,
        "keep_float": options.keep_float,
        "strict_math": options.strict_math,
        "verify": options.verify,
        "strip": options.strip,
        "context": options.context,
        "cache": options.cache,
    }
