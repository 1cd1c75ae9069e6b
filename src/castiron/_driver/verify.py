"""`castiron.verify`. It imports torch only when it is called."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from castiron._runtime.program import Program
from castiron._support.distribution import require_compiler
from castiron._support.errors import InputError

if TYPE_CHECKING:
    from castiron._driver.compile import Source


def verify(
    program: Program,
    model: "Source | Mapping[str, Source]",
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> dict[str, float]:
    """Compares a program's own code and weights with PyTorch, and returns each output's error.

    On a mismatch it raises `VerifyError`, which names the first layer that differs. `model` is
    whatever `compile` takes; an exported program may leave `args` to its example inputs. The check
    starts from the initial state, and leaves the program, the model and the arguments as they were.
    """
    if not isinstance(program, Program):
        raise InputError(
            f"verify needs a Program, from castiron.load or castiron.compile; got "
            f"{type(program).__name__}"
        )
    require_compiler("Verifying")
    from castiron._driver.verify_file import check

    return check(program, model, args, kwargs)
