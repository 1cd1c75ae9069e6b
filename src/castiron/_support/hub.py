"""How a model of the Hugging Face Hub is named."""

import os

HUB_PREFIX = "hf:"
CONFIG = "config.json"  # in every model's folder


def is_hub_source(source: object) -> bool:
    """`hf:OWNER/NAME`, or a folder that such a model was saved in."""
    if not isinstance(source, str | os.PathLike):
        return False
    return os.fsdecode(source).startswith(HUB_PREFIX) or os.path.isdir(source)
