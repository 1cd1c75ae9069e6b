"""The function that `torch.compile(backend="castiron")` finds by its entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from castiron._reference.torch_private import compile_lock
from castiron._support.distribution import require_compiler
from castiron._torch_compile.options import Options
from castiron._torch_compile.region import log, with_regions
from castiron._torch_compile.survey import Unsuited, survey


def castiron(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The work waits for the first call, whose inputs are all real. `mode` is Inductor's."""
    require_compiler()
    checked = Options.of(options or {})
    prepared: Callable[..., Any] | None = None

    def run(*inputs: Any) -> Any:
        nonlocal prepared
        if prepared is None:
            with compile_lock:
                prepared = prepared or _prepared(graph, inputs, checked)
        return prepared(*inputs)

    return run


def _prepared(graph: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    try:
        return with_regions(survey(graph, inputs), options).forward
    except Unsuited as reason:
        log.info("A graph stays in PyTorch: %s", reason)
        return graph
