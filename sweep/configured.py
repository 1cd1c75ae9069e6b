"""Audio, sequence and diffusion architectures, each built from a configuration of its library's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.seeding import picture, seed_weights

Draws = dict[str, Callable[[int], Tensor]]  # for each argument, from a seed to its tensor


def _signal(*shape: int) -> Callable[[int], Tensor]:
    return lambda seed: picture((1, 1, *shape), seed)[0] * 2 - 1


def _image(*shape: int) -> Callable[[int], Tensor]:
    return lambda seed: picture((1, *shape), seed) * 2 - 1


def _integers(below: int, *shape: int) -> Callable[[int], Tensor]:
    return lambda seed: torch.randint(below, shape, generator=torch.Generator().manual_seed(seed))


_NARROW = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
_BLOCKS = {
    "down_block_types": ["DownEncoderBlock2D"] * 3,
    "up_block_types": ["UpDecoderBlock2D"] * 3,
}

# What differs from the library's defaults, and the arguments.
_RECIPES: dict[str, tuple[dict[str, Any], Draws]] = {
    # Its noise is drawn and scaled by zero, so that an answer can be compared.
    "VitsModel": (
        {"noise_scale": 0.0, "noise_scale_duration": 0.0},
        {"input_ids": _integers(38, 1, 48)},
    ),
    "EncodecModel": ({}, {"input_values": _signal(1, 24_000)}),
    "SpeechT5HifiGan": ({}, {"spectrogram": _signal(64, 80)}),
    "Wav2Vec2ConformerForCTC": (
        _NARROW | {"num_hidden_layers": 4, "vocab_size": 32},
        {"input_values": _signal(32_000)},
    ),
    "FNetModel": ({"num_hidden_layers": 4}, {"input_ids": _integers(32_000, 1, 128)}),
    "MambaModel": (
        {"num_hidden_layers": 4, "use_cache": False},
        {"input_ids": _integers(50_000, 1, 32)},
    ),
    "PatchTSTForPrediction": (
        {"num_input_channels": 7, "context_length": 512, "patch_length": 16, "patch_stride": 8},
        {"past_values": _signal(512, 7)},
    ),
    "UNet2DConditionModel": (
        {"block_out_channels": (64, 128, 256, 256), "cross_attention_dim": 256},
        {
            "sample": _image(4, 32, 32),
            "timestep": _integers(1000, 1),
            "encoder_hidden_states": _signal(77, 256),
        },
    ),
    "DiTTransformer2DModel": (
        {"num_attention_heads": 6, "attention_head_dim": 64, "num_layers": 12},
        {
            "hidden_states": _image(4, 32, 32),
            "timestep": _integers(1000, 1),
            "class_labels": _integers(1000, 1),
        },
    ),
    "AutoencoderKL": (
        _BLOCKS | {"block_out_channels": (64, 128, 128)},
        {"sample": _image(3, 128, 128)},
    ),
}


def configured(library: Any, name: str) -> tuple[nn.Module, Draws]:
    (settings, draws), kind = _RECIPES[name], getattr(library, name)
    takes_config = hasattr(kind, "config_class")  # as in transformers
    model = kind(kind.config_class(**settings)) if takes_config else kind(**settings)
    seed_weights(model, [next(iter(draws.values()))(2)])
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("codebook.embed"):  # it starts as zeros
            buffer.normal_(std=0.1)
    return model, draws
