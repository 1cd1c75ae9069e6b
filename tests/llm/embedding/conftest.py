from types import SimpleNamespace

import pytest

import castiron
import castiron.llm
from llm.embedding.small_models import cross_encoder, embedder, save_network, saved, word_pieces

PROMPTS = {"query": "Look for: ", "document": "It is: ", "usual": "As to "}


def _compiled(theirs, folder):
    program = castiron.compile(saved(theirs, folder / "model"))
    program.save(file := folder / "model.iron")
    ours = castiron.llm.load(file, threads=2)
    return SimpleNamespace(theirs=theirs, ours=ours, file=str(file), folder=folder / "model")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """With every setting that its texts and its pooling can have."""
    folder = tmp_path_factory.mktemp("bert")
    network = save_network(folder, "bert", word_pieces())
    options = {"prompts": PROMPTS, "default_prompt_name": "usual"}
    return _compiled(
        embedder(network, include_prompt=False, head=True, lowers=True, **options), folder
    )


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    return _compiled(cross_encoder(folder, "bert", word_pieces()), folder)
