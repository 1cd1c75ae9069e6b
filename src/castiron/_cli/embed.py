"""Turn texts into vectors with a compiled embedding model."""

import argparse
import json
from pathlib import Path

import numpy as np

from castiron import llm
from castiron._cli.options import check_output
from castiron._cli.texts import add_text_arguments, read_texts
from castiron._support.atomic_file import atomic_file
from castiron._support.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="MODEL.iron")
    add_text_arguments(parser)
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="put this before each text")
    prompt.add_argument("--prompt-name", metavar="NAME", help="use this one of the model's prompts")
    add("--normalize", action="store_true", help="scale each vector to a length of 1")
    add("--dimensions", type=int, metavar="N", help="keep the first N values of each vector")
    add("-o", "--output", metavar="OUT.npy", help="default: print a line of JSON for each text")


def execute(options: argparse.Namespace) -> None:
    if options.output:
        if Path(options.output).suffix.lower() not in ("", ".npy"):
            raise InputError(f"{options.output}: -o writes a .npy file. Leave it out to print JSON")
        check_output(options.output, filter(None, [options.file, options.lines]))
    model = llm.load(options.file, options.threads)
    if not isinstance(model, llm.EmbeddingModel):
        raise InputError(f"{options.file} is not an embedding model")
    vectors = model.embed(
        read_texts(options),
        prompt=options.prompt,
        prompt_name=options.prompt_name,
        normalize=options.normalize,
        dimensions=options.dimensions,
    )
    if options.output:
        with atomic_file(options.output) as file:
            np.save(file, vectors)
    else:
        for vector in vectors:
            print(json.dumps([float(str(x)) for x in vector]))  # float32's own few digits
