"""Fetches what a benchmark builds from: a peer's source, and a model's folder."""

import sys
import tarfile
from pathlib import Path

from harness.process import run


def source_package(requirement: str, folder: Path) -> None:
    """Unpacks the source of `NAME==VERSION` into an empty folder."""
    only_source = ["--no-deps", "--no-binary", requirement.partition("=")[0]]
    run(sys.executable, "-m", "pip", "download", *only_source, "-d", folder, requirement)
    (archive,) = folder.iterdir()
    with tarfile.open(archive) as contents:
        contents.extractall(folder, filter="data")
    archive.unlink()


def model_folder(model: str) -> Path:
    """Of `hf:OWNER/NAME`, or the folder that is given."""
    from huggingface_hub import snapshot_download

    if not model.startswith("hf:"):
        return Path(model)
    wanted = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
    return Path(snapshot_download(model[3:], allow_patterns=wanted, ignore_patterns="*/*"))
