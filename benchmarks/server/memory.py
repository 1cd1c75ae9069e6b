"""Follow the memory of `castiron serve` over many requests of mixed kinds, to a tiny model."""

import argparse
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from benchmarks.server import servers
from harness.cli import exit_on_child_error, progress
from harness.markdown import table
from harness.process import in_child

_STAGES = 10
_TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}assistant:"


@exit_on_child_error()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.server.memory", description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="LLM.iron", help="default: compile a tiny model")
    add("--requests", type=int, default=10_000, help="default: 10000")
    add("--clients", type=int, default=16, help="default: 16")
    options = parser.parse_args()
    rows, failures = [], 0
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.clients) as clients:
        file = options.file or in_child(_compile_tiny, Path(folder))
        with servers.running(servers.castiron(file, "--threads", 1)) as (process, port):
            for stage in range(_STAGES):
                start, end = (options.requests * x // _STAGES for x in (stage, stage + 1))
                failures += sum(clients.map(lambda x: not _ask(port, x), range(start, end)))
                rows.append([end, f"{servers.resident_bytes(process) / 1e6:.1f}"])
                progress(f"{end} requests: {rows[-1][1]} MB")
    print(table(["requests", "resident, MB"], rows))
    if failures:
        sys.exit(f"{failures} requests did not get the answer that they should")


def _ask(port: int, number: int) -> bool:
    """Whether it goes as it should. No two have the same words or schema."""
    choose = random.Random(number)
    words = ("".join(choose.choices(ascii_lowercase, k=5)) for _ in range(choose.randint(6, 18)))
    text = " ".join(words)
    schema = {"type": "object", "properties": {"count": {"type": "integer", "maximum": number}}}
    tool = {"type": "function", "function": {"name": "tool", "parameters": schema}}
    kinds: list[dict[str, Any]] = [
        {},
        {"stream": True},
        {"logprobs": True, "top_logprobs": 2, "n": 2},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"tools": [tool], "tool_choice": "required", "stream": True},
        {"messages": None, "prompt": text},
        {"temperature": -1},  # it is refused
        {"stream": True, "max_tokens": 200},  # its client leaves
    ]
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 3, "temperature": 1}
    body |= (kind := kinds[number % len(kinds)])
    with servers.connect(port) as connection:
        answer = servers.post(
            connection, "/v1/completions" if "prompt" in kind else servers.CHAT, body
        )
        said = answer.read(1 if kind is kinds[-1] else None)
    if kind is kinds[-2]:
        return bool(answer.status == 400)
    return answer.status == 200 and b'"error":' not in said


def _compile_tiny(folder: Path) -> Path:
    import torch
    import transformers

    import castiron
    from harness.tokens import tokenizer_of_bytes

    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer_of_bytes(), eos_token="<end>", chat_template=_TEMPLATE
    ).save_pretrained(folder)
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=257, eos_token_id=256, num_hidden_layers=2, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    castiron.compile(folder, context=1024).save(file := folder / "tiny.iron")
    return file


if __name__ == "__main__":
    main()
