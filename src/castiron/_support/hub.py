"""How a model of the Hugging Face Hub is named."""

import os
from enum import Enum

HUB_PREFIX = "hf:"
CONFIG = "config.json"  # in every model's folder
SPEECH = "speech.json"  # the attachment that marks a compiled speech model


class HubKind(Enum):
    """What a model is for, as a message says it. Each kind has one reader."""

    IMAGE = "an image model"
    CAUSAL = "a language model"
    EMBEDDING = "an embedding model"
    RERANKING = "a cross-encoder"
    ENCODER_DECODER = "an encoder-decoder"
    SPEECH = "a speech model"


def is_hub_source(source: object) -> bool:
    """`hf:OWNER/NAME`, or a folder that such a model was saved in."""
    if not isinstance(source, str | os.PathLike):
        return False
    return os.fsdecode(source).startswith(HUB_PREFIX) or os.path.isdir(source)
