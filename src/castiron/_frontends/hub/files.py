"""Finds a model's files, in its folder or on the Hub."""

import importlib.util
import os

from castiron._frontends.torch.advice import summary
from castiron._support.errors import CompileError
from castiron._support.hub import CONFIG, HUB_PREFIX


def find(name: str, file: str) -> str | None:
    """The path of a file that the model need not have."""
    if os.path.isdir(name):
        return path if os.path.isfile(path := os.path.join(name, file)) else None
    return download(name, file) if importlib.util.find_spec("huggingface_hub") else None


def download(name: str, file: str) -> str:
    """Empty if the model lacks a file other than its config."""
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(name, file)
    except Exception as error:  # the client's errors have no common base
        if file != CONFIG and isinstance(error, huggingface_hub.errors.EntryNotFoundError):
            return ""
        raise CompileError(
            f"Cannot find or read the model {HUB_PREFIX}{name}. It must be OWNER/NAME, with a "
            f"{CONFIG} of transformers or timm. From another repository, download the .onnx or .pt "
            f"file, and compile that. The Hub's client said: {summary(error)}"
        ) from error
