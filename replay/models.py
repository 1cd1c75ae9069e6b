"""Small models that between them reach every kernel and quantisation scheme."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn, randn
from torch.export import Dim

Options = dict[str, Any]  # of `castiron.compile`, or with `to`, of `castiron.export`

_V3, _V4, _ARM = "x86_64-v3", "x86_64-v4+vnni+bf16", "aarch64+dotprod"


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class _Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_unit(3, 16, 3, 2), _unit(16, 32, 3))
        self.inverted = nn.Sequential(_unit(32, 96, 1), _unit(96, 96, 3, 1, 96), _unit(96, 32, 1))
        self.down, self.gate = _unit(32, 64, 3, 2), nn.Conv2d(64, 64, 1)
        self.lateral, self.up = _unit(64, 16, 1), nn.ConvTranspose2d(64, 16, 2, 2)
        self.head = nn.Conv2d(64, 20, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        x = x + self.inverted(x)
        y = F.max_pool2d(self.down(x), 3, 1, 1)
        coarse = self.lateral(y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid())
        y = self.head(torch.cat([x, F.interpolate(coarse, scale_factor=2), self.up(y)], 1))
        return torch.cat([y[:, :16].softmax(1), y[:, 16:].sigmoid()], 1).flatten(2).mT


class _Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(500, 128), nn.LayerNorm(128)
        self.projections = nn.ModuleList(nn.Linear(128, 128) for _ in "qkv")
        self.mlp = nn.Sequential(nn.Linear(128, 2048), nn.GELU(), nn.Linear(2048, 128))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.norm(self.embedding(tokens))
        q, k, v = (p(x).unflatten(2, (4, 32)).transpose(1, 2) for p in self.projections)
        x = x + ((q @ k.mT / 32**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return self.mlp(x)[:, 0]


class _Dynamic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.history = nn.Buffer(torch.zeros(8, 4))

    def forward(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
        self.history[2:4] += boxes[:2]
        kept = torchvision.ops.nms(boxes, scores, 0.5)
        halved = torch.while_loop(lambda x: x.max() > 1, lambda x: (x / 2,), (scores,))[0]
        chosen = torch.cond(scores.sum() > 0, torch.sin, torch.cos, (halved,))
        counts = torch.zeros(9).scatter_add(0, scores.argsort() % 9, scores.cumsum(0))
        return boxes[kept], (chosen > 0).nonzero(), counts, self.history.var(0), scores.topk(2)[1]


def _detector(size: int = 160, batch: int = 1, **options: Any) -> Options:
    args = (randn(batch, 3, size, size),)
    if options.get("quantize"):
        options["calibration"] = [args]
    return {"source": _Detector().eval(), "args": args, "target": _V3, **options}


def _encoder(**options: Any) -> Options:
    args = (torch.randint(500, (1, 96)),)
    return {"source": _Encoder().eval(), "args": args, "target": _V3, **options}


def _plain(model: nn.Module, *shape: int, target: str | list[str] = _V3) -> Options:
    return {"source": model.eval(), "args": (randn(shape),), "target": target}


def _volume() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv3d(4, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU()),
        *(nn.Conv3d(16, 16, 3, padding=1), nn.AvgPool3d(2), nn.Upsample(None, 2, "trilinear")),
    )


def _dynamic() -> Options:
    count = {0: Dim("count", min=2, max=500)}
    args = (torch.rand(30, 4).cumsum(1), randn(30))
    shapes = (count, count)
    return {"source": _Dynamic().eval(), "args": args, "dynamic_shapes": shapes, "target": _V3}


def _llama(folder: Path, **options: Any) -> Options:
    import tokenizers
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(i): i for i in range(256)}, "0")
    tokenizer = tokenizers.Tokenizer(words)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return {"source": folder, "context": 600, "target": _V3, **options}


_ANY_SIZE = ({2: 8 * Dim("rows", min=2, max=40), 3: 8 * Dim("columns", min=2, max=40)},)
_ANY_LENGTH = ({1: Dim("length", min=2, max=512)},)

# Each is given a scratch folder.
MODELS: dict[str, Callable[[Path], Options]] = {
    "resnet18": lambda _: _plain(torchvision.models.resnet18(), 1, 3, 224, 224, target=[_V3, _V4]),
    "volume": lambda _: _plain(_volume(), 1, 4, 24, 24, 24),
    "lstm": lambda _: _plain(nn.LSTM(16, 32), 4, 1, 16),
    "control-flow": lambda _: _dynamic(),
    "detector": lambda _: _detector(320, target=[_V3, _V4]),
    "detector-arm": lambda _: _detector(target=_ARM),
    "detector-batch": lambda _: _detector(batch=8, strict_math=True),
    "detector-any-size": lambda _: _detector(dynamic_shapes=_ANY_SIZE),
    "detector-int8": lambda _: _detector(quantize="int8"),
    "detector-int8-vnni": lambda _: _detector(quantize="int8", target=_V4),
    "detector-int8-arm": lambda _: _detector(quantize="int8", target=_ARM),
    "detector-16a4w": lambda _: _detector(quantize="16a4w"),
    "detector-bfloat16": lambda _: _detector(precision="bfloat16", target=_V4),
    "detector-onnx": lambda _: _detector(to="onnx"),
    "detector-onnx-int8": lambda _: _detector(to="onnx", quantize="int8"),
    "encoder": lambda _: _encoder(target=[_V3, _V4]),
    "encoder-any-length": lambda _: _encoder(dynamic_shapes=_ANY_LENGTH),
    "encoder-int8-dynamic": lambda _: _encoder(quantize="int8-dynamic"),
    "encoder-float16": lambda _: _encoder(precision="float16"),
    "encoder-onnx-w4": lambda _: _encoder(to="onnx", quantize="w4"),
    "llama": _llama,
    "llama-w4": lambda folder: _llama(folder, quantize="w4"),
    "llama-w8-vnni": lambda folder: _llama(folder, quantize="w8", target=_V4),
}
