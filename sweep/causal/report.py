"""Writes the page that lists the architectures."""

import re
from collections.abc import Iterable, Mapping

import transformers

from harness.markdown import paragraph, table
from sweep.causal.check import (
    CONTEXT,
    FEWEST_DISTINCT,
    NEW_TOKENS,
    PROMPT_TOKENS,
    TOLERANCE,
    Result,
)
from sweep.records import Outcome

_REPETITIVE = "These repeat a few tokens in transformers too, so mainly their logits are tested:"


def page(results: Mapping[str, Result | None]) -> str:
    passing = {kind: x for kind, x in results.items() if x and x.outcome == Outcome.PASSES}
    dull = [kind for kind, x in passing.items() if x.distinct_tokens < FEWEST_DISTINCT]
    pending = [kind for kind, x in results.items() if not x]
    others = {kind: x for kind, x in results.items() if x and kind not in passing}
    wrong = sum(x.outcome == Outcome.WRONG for x in others.values())
    rows = ((f"`{kind}`", x.outcome, _short(x.cause)) for kind, x in others.items())
    blocks = [
        "# Architectures of language models",
        paragraph(
            f"Of the {len(results)} causal model types in transformers {transformers.__version__}, "
            f"{len(passing)} ({len(passing) / len(results):.1%}) compile and generate what "
            f"transformers does, and {wrong or 'none'} gave other tokens. "
            + f"{len(pending)} have not been run yet. "
            * bool(pending)
            + "A model's type is the `model_type` in its `config.json`. "
            "[Language models](language-models.md) says how to compile one."
        ),
        "## Pass",
        _names(passing),
        *([paragraph(f"{_REPETITIVE} {_names(dull)}.")] if dull else []),
        "## Do not compile",
        table(("type", "outcome", "cause"), rows),
        *(["## Not run yet", _names(pending)] if pending else []),
        "## Method",
        paragraph(
            "Every type that `AutoModelForCausalLM` takes is counted, even one with which "
            "transformers itself cannot continue a text. Encoders such as BERT count in their "
            "causal form, with `is_decoder`, and encoder-decoders such as BART as their decoder "
            "alone. Of a model that also takes images or sound, only text is tried."
        ),
        paragraph(
            "`python -m sweep.causal` writes this page. It shrinks each type's default "
            "configuration to a layer of each kind, seeds the weights, and compiles in float32 "
            f"with a context of {CONTEXT}. After a prompt of {PROMPT_TOKENS} tokens, the logits "
            f"must be within {TOLERANCE:g} of those of transformers, and the next {NEW_TOKENS} "
            "greedy tokens the same. Published weights and configurations are not tried."
        ),
        paragraph(
            "It keeps each type's result, and runs only the types that have none. `--failed` also "
            "redoes those that did not pass, and `--again` redoes all."
        ),
    ]
    return "\n\n".join(blocks) + "\n"


def _names(kinds: Iterable[str]) -> str:
    return paragraph(", ".join(f"`{kind}`" for kind in kinds))


def _short(message: str) -> str:
    """The cause, without the advice, and without what names this machine or this run."""
    text = re.sub(
        r"^Cannot generate text with FOLDER, a \S+ model: ", "", " ".join(message.split())
    )
    text = re.sub(r"\S*site-packages/|castiron\.\S*\.(?=\w+'>)", "", text).replace("FOLDER", "it")
    advice = r"\.? castiron takes causal|: it is not a decoder| GuardOn| Compile it in Python"
    advice += r"|(?<=supported) in model|\. Give at most"
    return re.split(advice, text)[0].removesuffix(":").replace("<", "&lt;")
