"""Commands as the user's shell writes them."""

import os
import re
from collections.abc import Iterable


def join_command(words: Iterable[str]) -> str:
    """To be pasted. Windows' cmd knows no single quotes, and would take a `>` for a redirection."""
    import shlex  # running a file has no need of it

    if os.name != "nt":
        return shlex.join(words)
    return " ".join(x if re.fullmatch(r"[\w+=:.\\/-]+", x) else f'"{x}"' for x in words)


def split_command(command: str) -> list[str]:
    """On Windows a backslash is part of a path. An open quote raises ValueError."""
    import shlex

    if os.name != "nt":
        return shlex.split(command)
    return [command] if os.path.isfile(command) else shlex.split(command.replace("\\", "/"))
