"""Tells when a second call of a model could only repeat the first."""

import operator

import torch
import xxhash


def fingerprint(model: torch.nn.Module) -> list[object] | None:
    """All that a call depends on besides its arguments, or None if that cannot be known.

    It is known for an exported graph of PyTorch's own operators. Python code may keep anything
    anywhere, and so may a custom operator. It owes nothing to capture, which is what is checked.
    """
    if (
        not isinstance(model, torch.fx.GraphModule)
        or model._forward_pre_hooks
        or model._forward_hooks
    ):
        return None
    nodes = list(model.graph.nodes)
    held = [operator.attrgetter(node.target)(model) for node in nodes if node.op == "get_attr"]
    if not all(map(_keeps_nothing, nodes)) or not all(map(_is_plain_tensor, held)):
        return None
    # A version shows a write that changed nothing this time. Some operators write and leave it.
    tensors = [*held, torch.get_rng_state()]
    return [(tensor._version, _digest(tensor)) for tensor in tensors]


def _keeps_nothing(node: torch.fx.Node) -> bool:
    if node.op == "call_function":
        return getattr(node.target, "namespace", None) == "aten" or node.target is operator.getitem
    return node.op in ("placeholder", "get_attr", "output") or node.target == "_guards_fn"


def _is_plain_tensor(held: object) -> bool:
    return (
        isinstance(held, torch.Tensor)
        and type(held) in (torch.Tensor, torch.nn.Parameter)
        and held.is_cpu
        and held.layout == torch.strided
        and not held.is_inference()  # it has no version
    )


def _digest(tensor: torch.Tensor) -> int:
    stored = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return xxhash.xxh3_128_intdigest(stored.numpy().data)
