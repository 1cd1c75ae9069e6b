"""Tells which library a model of the Hub is for, and what kind of model it is."""

import importlib.util
import json
import os
from pathlib import Path

from castiron._frontends.hub.adapters import base_of
from castiron._frontends.hub.files import download, find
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
    if (base := base_of(name)) and base != name:
        return _of_adapter(name, base)
    if is_for_timm(name):
        return HubKind.IMAGE
    require_transformers()
    with quiet_torch():
        from castiron._frontends.hub import architectures  # it imports transformers

        return architectures.kind_of(name)


def _of_adapter(source: str, base: str) -> HubKind:
    if base_of(base) not in (None, base) or hub_kind(base) is not HubKind.CAUSAL:
        raise CompileError(
            f"{source} is an adapter for {base}, which is not a causal language model. Merge it "
            "with peft's merge_and_unload, and compile what save_pretrained then saves."
        )
    return HubKind.CAUSAL


def _in_sentence_transformers(source: str) -> HubKind | None:
    """Its list of modules decides, since the config is that of the first alone."""
    name = source.removeprefix(HUB_PREFIX)
    if not find(name, "modules.json"):
        return None
    path = find(name, _SETTINGS)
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


def is_for_timm(source: str) -> bool:
    """If not, it is for transformers, which reports a config that cannot be read."""
    name = source.removeprefix(HUB_PREFIX)
    if os.path.isdir(name):
        path = os.path.join(name, CONFIG)
    elif importlib.util.find_spec("huggingface_hub"):
        path = download(name, CONFIG)
    else:  # both libraries bring it, so all that is left to choose is which to ask for
        return name.startswith("timm/")
    try:
        config = json.loads(Path(path).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(config, dict) and "architecture" in config and "model_type" not in config
