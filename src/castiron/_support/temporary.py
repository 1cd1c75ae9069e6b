"""Temporary folders that may be left behind: Windows cannot delete a file that is in use."""

import tempfile
from pathlib import Path


def temporary_folder(inside: Path | None = None) -> tempfile.TemporaryDirectory[str]:
    """It is hidden if it is `inside` a folder of the user's."""
    suffix, prefix = (".tmp", ".castiron-") if inside else ("", "castiron-")
    return tempfile.TemporaryDirectory(suffix, prefix, inside, ignore_cleanup_errors=True)
