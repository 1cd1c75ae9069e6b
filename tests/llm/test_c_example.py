"""The example that generates in C."""

from pathlib import Path

from runtime import native

from castiron._runtime import library
from llm.small_models import CONTEXT, changed, greedy

EXAMPLE = Path(__file__).parents[2] / "examples" / "c" / "generate"


def test_it_gives_the_tokens_of_transformers(llama, tmp_path):
    built, folder = tmp_path / "generate", Path(library.PATH).parent
    native.gcc(*EXAMPLE.glob("*.c"), library.PATH, f"-Wl,-rpath,{folder}", "-o", built)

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
