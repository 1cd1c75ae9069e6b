"""Order texts by how well they answer a query, with a compiled cross-encoder or embedding model."""

import argparse
import json

from castiron import llm
from castiron._cli.terminal import printable
from castiron._cli.texts import add_text_arguments, read_texts
from castiron._support.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="MODEL.iron")
    add("--query", metavar="TEXT", required=True)
    add_text_arguments(parser)
    add("--top-k", type=int, metavar="K", help="show only this many; default: all")
    add("--json", action="store_true", help="print JSON, with each text's index and score")


def execute(options: argparse.Namespace) -> None:
    model = llm.load(options.file, options.threads)
    if not isinstance(model, llm.Reranker | llm.EmbeddingModel):
        raise InputError(f"{options.file} is not a cross-encoder or an embedding model")
    texts = read_texts(options)
    ranking = model.rank(options.query, texts, top_k=options.top_k, return_documents=True)
    if options.json:
        print(json.dumps(ranking))
    else:
        for found in ranking:
            print(f"{found['score']:8.4f}  {printable(found['text'])}")
