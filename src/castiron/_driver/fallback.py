"""Does without a special instruction whose code fails the check on this CPU."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from castiron._backends.cpu import targets
from castiron._backends.cpu.targets import Extension, Target
from castiron._support.errors import VerifyError
from castiron._verify.reference import ReferenceFails

_Result = TypeVar("_Result")


def with_fallback(
    attempt: Callable[[Sequence[Target]], _Result], chosen: Sequence[Target], notes: list[str]
) -> _Result:
    """`attempt` builds and checks. The result, and the notes that it adds, are of its last call."""
    kept = len(notes)
    tried = [x for x in chosen if targets.runs_here(x)]
    suspects = list(dict.fromkeys(x for target in tried for x in reversed(target.extensions)))

    def without(dropped: Collection[Extension]) -> _Result:
        del notes[kept:]
        changed = {
            old: old.extended(x for x in old.extensions if x not in dropped)
            for old in tried
            if any(x in dropped for x in old.extensions)
        }
        result = attempt(targets.best_first(changed.get(x, x) for x in chosen))
        notes.extend(
            f"The code for {old.name} gave wrong answers on this CPU, so castiron built {new.name} "
            "instead, which passed the check."
            for old, new in changed.items()
        )
        return result

    try:
        return attempt(chosen)
    except VerifyError as failure:
        if not suspects or isinstance(failure, ReferenceFails):
            raise
        try:
            plain = without(suspects)
        except VerifyError:
            raise failure from failure.__cause__  # no instruction is to blame
    if len(suspects) == 1:
        return plain
    del plain  # its weights
    for suspect in suspects:
        try:
            return without([suspect])
        except VerifyError:
            continue
    return without(suspects)
