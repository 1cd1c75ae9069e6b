"""Captures a model that scores a token for each frame of a clip, as wav2vec 2.0 does."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from castiron._frontends.hub import pretrained
from castiron._frontends.hub.architectures import reading
from castiron._frontends.hub.seq2seq.capturing import by_own_paths
from castiron._frontends.hub.seq2seq.loading import Captured, refusal
from castiron._frontends.hub.speech.extractors import load_extractor, probe, whole_clip_module
from castiron._frontends.torch.size_coverage import capture_model
from castiron._support.hub import HUB_PREFIX
from castiron.speech._contents import CtcContents
from castiron.speech._ctc import spelled

_SHORTEST, _LONGEST = 0.1, 30  # seconds in a clip


class Listen(nn.Module):
    def __init__(self, front_end: nn.Module, model: nn.Module) -> None:
        super().__init__()
        self.front_end, self.model = front_end, model
        self.eval()

    def forward(self, samples: Tensor) -> Tensor:
        logits: Tensor = self.model(self.front_end(samples)[None]).logits
        return logits[0]


def capture_methods(source: str, config: Any) -> Captured:
    extractor = load_extractor(source)
    if (front_end := whole_clip_module(extractor)) is None:
        reason = f"castiron cannot compute the features of its {type(extractor).__name__}"
        raise refusal(source, config, reason)
    problem = f"{source} has no tokenizer. Save one beside the model: processor.save_pretrained"
    with reading(problem):
        loader: Any = transformers.AutoTokenizer
        tokenizer = loader.from_pretrained(source.removeprefix(HUB_PREFIX), trust_remote_code=False)
    rate = extractor.sampling_rate
    example = torch.from_numpy(probe(rate // 2))
    model = pretrained.load_weights(
        source, config, transformers.AutoModelForCTC, lambda x: Listen(front_end, x)(example)
    )
    module = Listen(front_end, model)
    with torch.no_grad():
        (frames, size), more = module(example).shape, len(module(example.repeat(5)))
    hop, tidies = round(4 * len(example) / (more - frames)), tokenizer.clean_up_tokenization_spaces
    contents = CtcContents(rate, hop, _pieces(tokenizer, size), bool(tidies))
    if not _spells_alike(contents, tokenizer):
        reason = f"castiron cannot spell out tokens as its {type(tokenizer).__name__} does"
        raise refusal(source, config, reason)
    samples = Dim("samples", min=int(_SHORTEST * rate), max=_LONGEST * rate)
    method = capture_model(module, (example,), None, ({0: samples},), None)
    method = replace(method, signature=replace(method.signature, output_names=("logits",)))
    return Captured({"forward": by_own_paths(method)}, contents.attachments())


def _pieces(tokenizer: Any, size: int) -> list[str]:
    """Each token's text. Between two letters, it keeps any space that it stands for."""

    def decoded(*tokens: int) -> str:
        return str(tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    letters = list(itertools.islice((x for x in range(size) if decoded(x).isalnum()), 3))

    def piece(token: int) -> str:
        first, last = [x for x in letters if x != token][:2]
        before = decoded(first)
        after = decoded(first, last).removeprefix(before)
        return decoded(first, token, last).removeprefix(before).removesuffix(after)

    return list(map(piece if len(letters) == 3 else decoded, range(size)))


def _spells_alike(contents: CtcContents, tokenizer: Any) -> bool:
    """On seeded frames, with repeats, blanks and spaces among them."""
    random, pieces = np.random.default_rng(0), contents.pieces
    gaps = [token for token, piece in enumerate(pieces) if not piece.strip()]
    frames = np.r_[random.integers(len(pieces), size=200), gaps * 20].astype(int)
    frames = random.permutation(frames).repeat(random.integers(1, 3, len(frames))).tolist()
    tokens = (token for token, _ in itertools.groupby(frames))
    return bool(spelled(contents, tokens) == tokenizer.decode(frames))
