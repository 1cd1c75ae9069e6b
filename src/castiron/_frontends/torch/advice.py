"""Turns a failure of torch.export into its place in the model, and a fix that the user can make."""

import re
from dataclasses import dataclass

from castiron._frontends.torch.places import Place
from castiron._support.errors import CompileError


@dataclass(frozen=True)
class FixedSize:
    """Where the tracer came to take a dynamic size for a constant."""

    value: int
    place: Place
    is_converted: bool  # by `int()` or `__index__`, and not by a comparison or an operator


_LEAVE_IT = (
    "That code belongs to {library}. See whether the model has a setting or an argument that "
    "avoids it, or compile the submodules on either side of it. Or use torch.compile(model, "
    'backend="castiron"), which leaves such code to PyTorch.'
)
_AFRESH = "If the model keeps tensors from an earlier call, build it afresh and compile it first."

# By what PyTorch's message or the error's type says. These fixes are to the call.
_CALL_FIXES = {
    r"\d+ not in range \[": "Give an example whose sizes are within the bounds in dynamic_shapes.",
    r"Constraints violated|conflicts between user-specified ranges": (
        "The model does not work alike at every size in dynamic_shapes. Narrow the range, or "
        f"derive the size as in 32 * Dim(...). {_AFRESH}"
    ),
    r"torch\.classes\.\w+\.\w+ParamsBase": (
        "torch.ao's quantised modules hide their weights from the tracer. Compile the float model, "
        'with quantize="int8-dynamic" in place of quantize_dynamic.'
    ),
    r"in output, which is not a known type": (
        "Return tensors, in tuples, lists or dicts. For a transformers model, pass use_cache=False."
    ),
    r"Unsupported input type": "Give tensors and numbers, in tuples, lists, dicts or dataclasses.",
    r"dynamic_shapes|Node arity mismatch": (
        "dynamic_shapes needs one entry for each argument, nested as they are, as in "
        "({0: Dim('batch', max=8)}, None). A dataclass takes a list, with an entry for each "
        "attribute that is not None."
    ),
}
# These are to the model's code: the cause, and the fix if that code is the user's own.
_CODE_FIXES = {
    r"Could not extract specialized integer": (
        "Python needs a number there, but the inputs' values decide it.",
        "Keep it as a tensor, or use torch.while_loop for a loop whose length depends on data.",
    ),
    r"GuardOnDataDependent|[Dd]ata.?[Dd]ependent": (
        "The tracer cannot see a tensor's values.",
        "Choose with torch.where or torch.cond, loop with torch.while_loop, or state what always "
        "holds with torch._check(...).",
    ),
    r"numpy|data pointer|data_ptr": (
        "The tracer follows only torch operators.",
        "Use them in place of NumPy or other libraries, or move that part out of the model.",
    ),
    r"\bSym(Int|Float|Bool)\b": (
        "That call needs a plain number, and gets a dynamic size.",
        "Compute with Python's operators, as in n ** 0.5, or with torch.sym_max and its like.",
    ),
    r"": ("The model runs, but the tracer cannot follow it.", "Use only torch operators there."),
}


def cannot_trace(error: Exception, place: Place) -> CompileError:
    said = f"{type(error).__name__}: {error}"
    fix = next((fix for sign, fix in _CALL_FIXES.items() if re.search(sign, said)), None)
    if fix is None:
        cause, edit = next(found for sign, found in _CODE_FIXES.items() if re.search(sign, said))
        fix = f"{cause} {_LEAVE_IT.format(library=place.library) if place.library else edit}"
    return CompileError(
        f"torch.export cannot trace the model{place}{summary(error)}{_findings(error)}\n{fix}"
    )


def fails_in_eager(error: Exception, place: Place) -> CompileError:
    is_misfit = isinstance(error, TypeError) and not place.layer and "argument" in str(error)
    fix = "the arguments of the model's forward()" if is_misfit else "ones that the model takes"
    return CompileError(
        f"PyTorch itself fails to run the model{place}{summary(error)}\n"
        f"The example inputs must be {fix}."
    )


def not_dynamic(name: str, fixed: FixedSize) -> CompileError:
    static = "leave that dimension out of dynamic_shapes, and pad or resize inputs to one size"
    if fixed.is_converted:
        cause = "An int(), len(), range() or list index there turns the size into a plain number."
        edit = "Use x.shape[i] as it is, with tensor operators in place of a loop over it"
    else:
        cause = f"That code takes only this size, or compares it with a constant. {_AFRESH}"
        edit = "Pool or resize to that size before it"
    if library := fixed.place.library:
        edit = (
            f"That code belongs to {library}: see whether the model has a setting for varying "
            "sizes, such as dynamic_img_size=True or interpolate_pos_encoding=True"
            if fixed.place.lines
            else "Check that it is the right dimension"
        )
    return CompileError(
        f"{name} is to be dynamic, but the model makes it {fixed.value}{fixed.place}{cause}\n"
        f"{edit}. Or {static}."
    )


def summary(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {_without_debugging_tips(line)}"


def _findings(error: BaseException) -> str:
    """Which constraints on sizes failed, and the ones that PyTorch suggests in their place."""
    lines = str(error).partition("\nThe error above")[0].splitlines()[1:]
    if not any(line.startswith(("Suggested fixes", "  - ", "- ")) for line in lines):
        return ""
    return "".join(f"\n{_without_debugging_tips(line)[:200]}" for line in lines[:12] if line)


def _without_debugging_tips(line: str) -> str:
    return re.split(r" For more information| If you're using|  \(Size-like", line)[0]
