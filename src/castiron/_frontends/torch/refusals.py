"""Gathers the operators that cannot be compiled, for one message that lists them all."""

from torch import fx

from castiron._frontends.torch.origins import origin_of
from castiron._ir.graph import Origin
from castiron._support.errors import CompileError


class Refusals:
    def __init__(self) -> None:
        self._places: dict[str, dict[Origin, None]] = {}
        self._annotations: list[dict[str, object]] = []

    def add(self, node: fx.Node, reason: str) -> None:
        self._annotations += filter(None, [node.meta.get("custom")])
        what = str(getattr(node.target, "__name__", node.target))
        if namespace := getattr(node.target, "namespace", None):
            what = f"{namespace}.{what.removesuffix('.default')}"
        # A decomposition may have put this operator in place of the one that the user called.
        called = (node.meta.get("torch_fn") or ("", ""))[1].rpartition(".")[2]
        if called and called.strip("_") not in what:
            what += f", from {called}"
        self._places.setdefault(f"{what}: {reason}" if reason else what, {})[origin_of(node)] = None

    def raise_if_any(self) -> None:
        if not self._places:
            return
        lines = ["The model uses operators that castiron cannot compile:"]
        for what, places in self._places.items():
            lines += [f"  {what}", *(f"    in {place}" for place in places if str(place))]
        lines.append(
            "Rewrite them with other operators, or leave out their results with `outputs`."
        )
        error = CompileError("\n".join(lines))
        error.refused = tuple(self._annotations)
        raise error
