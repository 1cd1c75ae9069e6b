"""The example that generates in C."""

import os
import subprocess
import sysconfig
from pathlib import Path

from runtime import native

from castiron._runtime import library
from llm.small_models import CONTEXT, changed, greedy

EXAMPLE = Path(__file__).parents[2] / "examples" / "c" / "generate"


def build(folder, tokenizer, *flags):
    runtime = [library.PATH, f"-Wl,-rpath,{Path(library.PATH).parent}"]
    built = folder / "generate"
    native.gcc(EXAMPLE / "generate.c", EXAMPLE / tokenizer, *runtime, *flags, "-o", built)
    return built


def test_with_a_tokenizer_library_it_gives_the_text_of_transformers(llama, tmp_path):
    headers, folder, version = sysconfig.get_config_vars("INCLUDEPY", "LIBDIR", "LDVERSION")
    python = ["-isystem", headers, f"-L{folder}", f"-Wl,-rpath,{folder}", f"-lpython{version}"]
    built, prompt = build(tmp_path, "hugging_face.c", *python), "Grüß 👋"
    packages = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    said = subprocess.check_output([built, llama.file, prompt, "30"], env=packages).decode()
    made = greedy(llama.model, llama.tokenizer.encode(prompt), 30)
    text = llama.tokenizer.decode(made, skip_special_tokens=True)
    assert said == prompt + text.rstrip("\N{REPLACEMENT CHARACTER}") + "\n"


def test_with_token_ids_it_gives_those_of_transformers(llama, tmp_path):
    built = build(tmp_path, "token_ids.c")

    def made(file, prompt):
        said = native.output_of(built, file, " ".join(map(str, prompt)), "9")
        return list(map(int, said.split()))[len(prompt) :]

    long = llama.tokenizer.encode("Once upon a time" * 40)[: CONTEXT - 2]
    assert made(llama.file, long) == greedy(llama.model, long, 3)
    want = greedy(llama.model, [5], 9)
    assert made(llama.file, [5]) == want
    changed(llama.program, stop_tokens=[257, want[4]]).save(file := tmp_path / "llm.iron")
    assert made(file, [5]) == want[: want.index(want[4])]
    assert "cannot encode" in native.finished(built, file, "5 a", "1").stderr
