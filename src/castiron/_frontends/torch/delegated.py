"""Leaves an operator to PyTorch itself."""

import json
from typing import Any

import torch
from torch import Tensor, fx

from castiron._frontends.torch.symbolic import Sizes
from castiron._ir.delegated import PYTORCH, Delegated
from castiron._ir.graph import Value
from castiron._ir.sizes import Symbolic
from castiron._reference.tensors import Unsupported
from castiron._reference.torch_private import schema_of
from castiron._support.dtypes import DType


def call_of_torch(sizes: Sizes, node: fx.Node, target: Any, args: Any, kwargs: Any) -> Any:
    c, inputs = sizes.frame, []
    examples = node.meta["val"]
    several = isinstance(examples, list | tuple)
    results = examples if several else [examples]
    if schema_of(target).is_mutable or torch.Tag.nondeterministic_seeded in target.tags:
        raise Unsupported("PyTorch can be left only operators that are neither random nor in place")
    if not results or not all(isinstance(x, Tensor) for x in results):
        raise Unsupported("PyTorch can be left only operators that return tensors")

    def stored(item: Any) -> Any:
        if isinstance(item, Value | Symbolic):
            inputs.append(c.tensor(item, item.dtype if isinstance(item, Value) else DType.int64))
            kind = "tensor" if isinstance(item, Value) else "size"
            return {kind: len(inputs) - 1, "dtype": inputs[-1].dtype.name}
        if isinstance(item, torch.dtype):
            return {"dtype": str(item).removeprefix("torch.")}
        if isinstance(item, list | tuple):
            return list(map(stored, item))
        if not isinstance(item, bool | int | float | str | None):
            raise Unsupported(f"an argument of type {type(item).__name__} cannot go into a file")
        return item

    name = f"{target.namespace}.{target.__name__}"
    call = [name, stored(args), {key: stored(item) for key, item in kwargs.items()}]
    op = Delegated(PYTORCH, json.dumps(call).encode(), tuple(map(sizes.type, results)), (name,))
    made = c.add_many(op, *inputs)
    return list(made) if several else made[0]
