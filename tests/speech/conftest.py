from types import SimpleNamespace

import pytest

import castiron
import castiron.speech
from speech.small_models import save_whisper


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    model, extractor, tokenizer = save_whisper(folder := tmp_path_factory.mktemp("whisper"))
    program = castiron.compile(folder)
    program.save(file := str(folder / "model.iron"))
    return SimpleNamespace(**locals(), ours=castiron.speech.load(file, threads=1))
