"""castiron as a backend of ExecuTorch: see docs/executorch.md."""

from typing import TYPE_CHECKING, Any

from castiron._interop.pte import require_executorch
from castiron._interop.pte.backend_library import BACKEND_SOURCE, load_backend

if TYPE_CHECKING:
    from castiron.executorch._partitioner import CastironPartitioner

__all__ = ["BACKEND_SOURCE", "CastironPartitioner", "load_backend"]


def __getattr__(name: str) -> Any:
    """The partitioner imports ExecuTorch's compiler, which running a program does not need."""
    if name != "CastironPartitioner":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_executorch(name)
    from castiron.executorch._partitioner import CastironPartitioner

    return CastironPartitioner
