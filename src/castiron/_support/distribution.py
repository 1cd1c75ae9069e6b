"""The installed package: its version, and how to get its optional parts."""

import importlib.util
import re

from castiron._support.errors import CompileError, Error
from castiron._support.shell import join_command

NAME = "castiron-compiler"
_TRANSFORMERS = "transformers>=5.27"  # in no extra: generating has no need of it
_SENTENCE_TRANSFORMERS = "sentence-transformers>=6.3"
_PEFT = "peft>=0.21"


def version() -> str:
    from importlib import metadata  # slow to import, and running a file has no need of it

    return metadata.version(NAME)


def install_hint(*extras: str) -> str:
    """Names the packages themselves, so that it works wherever castiron came from."""
    from importlib import metadata

    stated = (line.partition(";") for line in metadata.requires(NAME) or ())
    markers = {f"extra == '{extra}'" for extra in extras}
    wanted = dict.fromkeys(name.strip() for name, _, when in stated if when.strip() in markers)
    return f"Run: pip install {join_command(wanted)}"


def requirement(distribution: str) -> str:
    """Its name, with the narrowest range of versions that an extra asks for."""
    from importlib import metadata

    stated = (line.partition(";")[0].strip() for line in metadata.requires(NAME) or ())
    found = [x for x in stated if re.split("[<>=!~ ]", x)[0] == distribution]
    return max(found, key=lambda x: x.count(","), default=distribution)


def reinstall_hint(package: str) -> str:
    """Names the installed release, since a newer one may not suit."""
    from importlib import metadata

    return f"Run: pip install --force-reinstall --no-deps {package}=={metadata.version(package)}"


def require(job: str, extra: str, *modules: str, error: type[Error] = CompileError) -> None:
    """Refuse `job` unless `modules`, which `extra` provides, are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise error(f"{job} needs {module}. {install_hint(extra)}")


def require_compiler(job: str = "Compiling") -> None:
    require(job, "compile", "torch", "ziglang", "tqdm")


def require_transformers() -> None:
    _require_release(_TRANSFORMERS)


def require_sentence_transformers() -> None:
    _require_release(_SENTENCE_TRANSFORMERS)


def require_peft() -> None:
    _require_release(_PEFT)


def require_torchvision() -> None:
    """It is in no extra, since only some detectors need it."""
    if importlib.util.find_spec("torchvision") is None:
        raise CompileError(
            "A model that selects or pools boxes needs torchvision. Run: pip install torchvision"
        )


def _require_release(wanted: str) -> None:
    """Before it is imported: an old one would fail there, with no word of the cause."""
    from importlib import metadata

    name = wanted.partition(">=")[0]
    try:
        found = metadata.version(name)
    except metadata.PackageNotFoundError:
        found = None
    if found is None or release(found) < release(wanted):
        have = f", and {found} is installed" if found else ""
        raise CompileError(
            f"Compiling a model of {name} needs {wanted}{have}. "
            f"{install_hint('llm')} {join_command([wanted])}"
        )


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
