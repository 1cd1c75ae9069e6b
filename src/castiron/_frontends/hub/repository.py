"""Tells which library a model of the Hub is for, and what kind of model it is."""

import importlib.util
import json
import os
from pathlib import Path

from castiron._frontends.torch.advice import summary
from castiron._frontends.torch.sources import quiet_torch
from castiron._support.distribution import require_transformers
from castiron._support.errors import CompileError
from castiron._support.hub import CONFIG, HUB_PREFIX, HubKind, is_hub_source

_SETTINGS = "config_sentence_transformers.json"


def hub_kind(source: object) -> HubKind | None:
    """None if it is not a model of the Hub. One of a kind that has no reader is refused."""
    if not isinstance(source, str | os.PathLike) or not is_hub_source(source):
        return None
    if kind := _in_sentence_transformers(name := os.fsdecode(source)):
        return kind
    if is_for_timm(name):
        return HubKind.IMAGE
    require_transformers()
    with quiet_torch():
        from castiron._frontends.hub import architectures  # it imports transformers

        return architectures.kind_of(name)


def _in_sentence_transformers(source: str) -> HubKind | None:
    """Its list of modules decides, since the config is that of the first alone."""
    name = source.removeprefix(HUB_PREFIX)
    if not _find(name, "modules.json"):
        return None
    path = _find(name, _SETTINGS)
    try:
        stated = json.loads(Path(path).read_bytes()).get("model_type") if path else None
    except (OSError, ValueError, AttributeError) as error:
        raise CompileError(f"Cannot read the {_SETTINGS} of {source}: {error}.") from None
    if stated not in (None, "SentenceTransformer", "CrossEncoder"):
        raise CompileError(
            f"{source} is a {stated} of sentence-transformers. castiron takes a "
            "SentenceTransformer or a CrossEncoder by name. For another kind, give its module and "
            "example inputs to castiron.compile."
        )
    return HubKind.RERANKING if stated == "CrossEncoder" else HubKind.EMBEDDING


def _find(name: str, file: str) -> str | None:
    """The path of a file that the model need not have."""
    if os.path.isdir(name):
        return path if os.path.isfile(path := os.path.join(name, file)) else None
    return _download(name, file) if importlib.util.find_spec("huggingface_hub") else None


def is_for_timm(source: str) -> bool:
    """If not, it is for transformers, which reports a config that cannot be read."""
    name = source.removeprefix(HUB_PREFIX)
    if os.path.isdir(name):
        path = os.path.join(name, CONFIG)
    elif importlib.util.find_spec("huggingface_hub"):
        path = _download(name, CONFIG)
    else:  # both libraries bring it, so all that is left to choose is which to ask for
        return name.startswith("timm/")
    try:
        config = json.loads(Path(path).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(config, dict) and "architecture" in config and "model_type" not in config


def _download(name: str, file: str) -> str:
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
