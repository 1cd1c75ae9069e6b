import functools
from types import SimpleNamespace

import pytest

import castiron
from llm.small_models import CONTEXT, TEMPLATE, save_model, save_tokenizer


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Each kind of model, compiled once. Only GPT-2 has no chat template."""

    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        model = save_model(folder, kind)
        tokenizer = save_tokenizer(folder, None if kind == "gpt2" else TEMPLATE)
        program = castiron.compile(folder, context=CONTEXT)
        program.save(file := folder / "llm.iron")
        return SimpleNamespace(
            model=model, tokenizer=tokenizer, program=program, folder=folder, file=str(file)
        )

    return make


@pytest.fixture
def llama(compiled):
    return compiled("llama")
