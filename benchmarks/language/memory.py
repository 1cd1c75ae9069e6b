"""Measure the peak memory of compiling a seeded Llama of 1.2 billion parameters."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from harness.cli import exit_on_child_error, progress
from harness.markdown import table
from harness.process import in_child, run


@exit_on_child_error()
def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.language.memory",
        description=__doc__,
        epilog="Other flags, such as --quantize w4, go to `castiron compile`.",
        allow_abbrev=False,
    )
    parser.add_argument("--layers", type=int, default=16, help="default: 16")
    parser.add_argument("--vocabulary", type=int, default=128256, help="default: 128256")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        parameters = in_child(save_model, folder, options.layers, options.vocabulary)
        file = Path(folder, "llm.iron")
        progress(f"compiling {parameters:,} parameters")
        done = run(sys.executable, "-m", "castiron", "compile", folder, *flags, "-o", file)
        seconds, peak = time.monotonic() - done.started, done.peak_bytes
        sizes = [f"{size / 1e9:.2f}" for size in (4 * parameters, file.stat().st_size, peak)]
    header = ["parameters", "float32, GB", "file, GB", "peak, GB", "peak / float32", "compile, s"]
    row = [f"{parameters:,}", *sizes, f"{peak / (4 * parameters):.2f}", f"{seconds:.0f}"]
    print(table(header, [row]))
    return 0


def save_model(folder: str, layers: int, vocabulary: int) -> int:
    """In bfloat16, as such models are published. Returns the count of parameters."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    return model.num_parameters()


if __name__ == "__main__":
    sys.exit(main())
