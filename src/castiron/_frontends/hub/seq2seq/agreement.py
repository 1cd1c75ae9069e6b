"""Compares a series of calls with transformers' `generate`, which has a cache of its own.

Verification trusts the Steps, and tries each method alone on an empty cache. This ties the Steps
to the model as it is, and then checks what the program's methods leave for each other.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from castiron._frontends.hub.seq2seq.capturing import Stepper
from castiron._frontends.hub.seq2seq.steps import Step
from castiron._reference.answers import error
from castiron._runtime.program import Program
from castiron._support.errors import VerifyError

# From a way to get each method by name, the logits after each token of a text, and its place.
Reading = Callable[[Callable[[str], Any]], Iterable[tuple[int, Tensor]]]

_TOLERANCE = 1e-3  # rounding is far below it, and a lost token far above


def seeded_tokens(model: Any, count: int, seed: int = 0) -> Tensor:
    """They are past the first few, where most models have their padding."""
    tables = (model.get_input_embeddings(), model.get_decoder().get_input_embeddings())
    size = min(table.weight.shape[0] for table in tables)
    return torch.randint(size // 2, size, (count,), generator=torch.Generator().manual_seed(seed))


class Agreement:
    """`read` must give the model's logits for `source` and `text`, whose first token starts it."""

    @torch.no_grad()
    def __init__(self, model: Any, source: Tensor, text: Tensor, read: Reading) -> None:
        self._read = read
        generate: Any = transformers.GenerationMixin.generate  # without a model's own protocol
        self._want = generate(
            model,
            source[None],
            decoder_start_token_id=int(text[0]),
            prefix_allowed_tokens_fn=lambda _, so_far: [int(text[len(so_far) % len(text)])],
            max_new_tokens=len(text),
            output_logits=True,
            return_dict_in_generate=True,
        ).logits

    @torch.no_grad()
    def holds_for(self, steps: Mapping[str, Step], cache: list[Tensor]) -> bool:
        return self._error(lambda name: Stepper(steps[name], cache)) <= _TOLERANCE

    def check(self, program: Program) -> None:
        """Raises VerifyError. The program must be in float32."""
        if not (found := self._error(functools.partial(Program.method, program))) <= _TOLERANCE:
            raise VerifyError(
                f"Over a series of calls, the program's logits are {found:.1e} from those of "
                f"transformers' generate, and at most {_TOLERANCE:.0e} is allowed."
            )

    def _error(self, method: Callable[[str], Any]) -> float:
        pairs = self._read(method)
        return max(error(got.numpy(), self._want[at][0].numpy()) for at, got in pairs)
