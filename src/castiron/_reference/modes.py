"""The base of the modes under which PyTorch gives another of the answers that it may give."""

import functools
from typing import Any

from castiron._reference.torch_private import TorchDispatchMode


class NestingMode(TorchDispatchMode):
    """A plain mode is off while it handles an operator, and so in a branch or a loop's body."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [functools.partial(self._run, x) if callable(x) else x for x in args]
        return self.dispatch(func, args, kwargs or {})

    def _run(self, function: Any, *args: Any) -> Any:
        with self:
            return function(*args)
