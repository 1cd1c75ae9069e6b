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


def hub_kind(source: object) -> HubKind | None:
    """None if it is not a model of the Hub. One of a kind that has no reader is refused."""
    if not isinstance(source, str | os.PathLike) or not is_hub_source(source):
        return None
    if is_for_timm(name := os.fsdecode(source)):
        return HubKind.IMAGE
    require_transformers()
    with quiet_torch():
        from castiron._frontends.hub import architectures  # it imports transformers

        return architectures.kind_of(name)


def is_for_timm(source: str) -> bool:
    """If not, it is for transformers, which reports a config that cannot be read."""
    name = source.removeprefix(HUB_PREFIX)
    if os.path.isdir(name):
        path = os.path.join(name, CONFIG)
    elif importlib.util.find_spec("huggingface_hub"):
        path = _download_config(name)
    else:  # both libraries bring it, so all that is left to choose is which to ask for
        return name.startswith("timm/")
    try:
        config = json.loads(Path(path).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(config, dict) and "architecture" in config and "model_type" not in config


def _download_config(name: str) -> str:
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(name, CONFIG)
    except Exception as error:  # the client's errors have no common base
        raise CompileError(
            f"Cannot find or read the model {HUB_PREFIX}{name}. It must be OWNER/NAME, with a "
            f"{CONFIG} of transformers or timm. From another repository, download the .onnx or .pt "
            f"file, and compile that. The Hub's client said: {summary(error)}"
        ) from error
