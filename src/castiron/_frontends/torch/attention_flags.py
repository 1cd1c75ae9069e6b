"""Lets the tracer past the ways in which models decide whether attention is causal."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch.nn import functional

from castiron._reference.torch_private import trusting_causal_hints


@contextlib.contextmanager
def traceable_causal_flags() -> Iterator[None]:
    attend = functional.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> Any:
        """`length > 1 and ...` gives a symbolic flag, which PyTorch's argument parser rejects."""
        if "is_causal" in kwargs:
            kwargs["is_causal"] = bool(kwargs["is_causal"])
        return attend(*args, **kwargs)

    with (
        mock.patch.object(functional, "scaled_dot_product_attention", attention),
        trusting_causal_hints(),
    ):
        yield
