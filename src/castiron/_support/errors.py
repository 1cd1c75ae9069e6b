"""The exceptions that castiron raises. Each message names the cause and the fix."""

OUR_FAULT = "This is a fault in castiron."


class Error(Exception):
    """The base of every castiron exception."""


class CompileError(Error):
    """The model cannot be compiled."""

    # Where operators are the cause: what their nodes were annotated with before the export.
    refused: tuple[dict[str, object], ...] = ()


class InternalError(CompileError):
    """A fault of the compiler's own. It takes the stage that failed, and what went wrong there."""

    def __str__(self) -> str:
        stage, problem = self.args
        return f"{stage} failed. {OUR_FAULT}\n{problem}".rstrip()


class VerifyError(Error):
    """A program's answers differ from PyTorch's."""


class LoadError(Error):
    """A `.iron` file cannot be opened, or cannot run on this machine."""


class InputError(Error):
    """A call's arguments are not what the program takes."""


class RunError(Error):
    """A layer failed during a call."""


class Cancelled(RunError):
    """`Program.cancel` stopped a call."""


# Tracebacks and pickles should show the public name.
for _error in (Error, *Error.__subclasses__(), InternalError, Cancelled):
    _error.__module__ = "castiron"
