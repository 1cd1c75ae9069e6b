"""Compiles one architecture, and compares what it generates with transformers."""

import random
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import castiron
from castiron._reference.answers import error
from sweep.causal.configs import VOCABULARY, small_config
from sweep.causal.seeded import save_model, save_tokenizer
from sweep.records import Outcome

# The prompt is more than a chunk, and takes a window's ring round.
PROMPT_TOKENS, NEW_TOKENS, CONTEXT = 560, 24, 640
TOLERANCE = 1e-3
FEWEST_DISTINCT = NEW_TOKENS // 3  # in a text that does not repeat itself

_CHUNK = 512
_SCALES = (0.3, 0.15, 0.6, 0.08)


@dataclass(frozen=True)
class Result:
    outcome: str
    cause: str = ""
    distinct_tokens: int = 0  # among those generated
    seconds: float = 0


def check(kind: str) -> Result:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        try:
            found = _check(kind, Path(folder))
        except Exception as failure:
            traceback.print_exc()
            found = Outcome.CRASHED, f"{type(failure).__name__}: {failure}", 0
    outcome, cause, distinct = found
    return Result(outcome, cause.replace(folder, "FOLDER"), distinct, time.monotonic() - started)


def _check(kind: str, folder: Path) -> tuple[str, str, int]:
    prompt = random.Random(0).choices(range(VOCABULARY - 2), k=PROMPT_TOKENS)
    try:
        want = _lively_text(kind, folder, prompt)
    except Exception as failure:
        traceback.print_exc()
        # Some types continue no text even in transformers, and must still be refused.
        want, why_not = None, f"{type(failure).__name__}: {failure}"
        if not any(folder.iterdir()):
            classes = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]]
            small_config(kind, architectures=classes).save_pretrained(folder)
            save_tokenizer(folder)
    try:
        program = castiron.compile(folder, context=CONTEXT)
    except (castiron.VerifyError, castiron.InternalError):
        raise
    except castiron.CompileError as refusal:
        traceback.print_exc()
        if want or "Cannot read the weights" not in str(refusal):
            return Outcome.REFUSED, str(refusal), 0
    if not want:
        return Outcome.NOT_BUILT, why_not, 0
    tokens = want.sequences[0, len(prompt) :].tolist()
    stream = castiron.llm.LanguageModel(program).generate(prompt, max_tokens=NEW_TOKENS)
    list(stream)
    if stream.tokens != tokens:
        return Outcome.WRONG, f"it gives {stream.tokens}, and transformers {tokens}", 0
    for start in range(0, len(prompt), _CHUNK):
        logits = program(np.array(prompt[start : start + _CHUNK]), start)
    if not (found := error(logits, want.logits[0][0].numpy())) <= TOLERANCE:
        return Outcome.WRONG, f"the prompt's logits are off by {found:.1e}", 0
    return Outcome.PASSES, "", len(set(tokens))


def _lively_text(kind: str, folder: Path, prompt: list[int]) -> Any:
    """What transformers generates, with the first weights that do not make it repeat itself."""
    tokens = torch.tensor([prompt])
    for scale in _SCALES:
        made = save_model(folder, kind, scale).generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=NEW_TOKENS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        if len(made.sequences[0, len(prompt) :].unique()) >= FEWEST_DISTINCT:
            break
    return made
