"""What the readers of encoder-decoders and of speech models share."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from castiron._frontends.torch.advice import summary
from castiron._reference.model import Model
from castiron._runtime.program import Program
from castiron._support.errors import CompileError


@dataclass(frozen=True)
class Captured:
    methods: Mapping[str, Model]
    attachments: Mapping[str, bytes]
    check: Callable[[Program], None] | None = None  # of the methods together, in float32
    notes: Sequence[str] = ()


def refusal(source: str, config: Any, reason: str) -> CompileError:
    return CompileError(
        f"Cannot compile {source}, a {config.model_type} model: {reason}. Load it in Python, and "
        "give its module and example inputs to castiron.compile."
    )


@contextlib.contextmanager
def stepping(source: str, config: Any) -> Iterator[None]:
    """Around the first calls of a model, which can fail in any way."""
    try:
        yield
    except (CompileError, MemoryError):
        raise
    except Exception as failure:
        reason = f"it does not run with a plain cache of keys and values ({summary(failure)})"
        raise refusal(source, config, reason) from failure


def start_token(source: str, model: Any) -> int:
    """The first that the decoder reads."""
    config = model.generation_config
    start = config.bos_token_id if (x := config.decoder_start_token_id) is None else x
    if type(start) is not int:
        raise CompileError(
            f"{source} does not say which token starts its decoder. Give it one "
            "decoder_start_token_id, in generation_config.json."
        )
    return start


OTHER_ANSWERS = "its answers change when it has a plain cache of keys and values"
