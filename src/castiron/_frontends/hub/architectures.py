"""Finds a model's class in transformers, and tells its kind by its config."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import transformers

from castiron._frontends.torch.advice import summary
from castiron._support.errors import CompileError
from castiron._support.hub import CONFIG, HUB_PREFIX, HubKind

_CLASSIFIER, _ENCODER = "a text classifier", "a text encoder"


def read_config(source: str) -> Any:
    name = source.removeprefix(HUB_PREFIX)
    if name == source and not os.path.isfile(os.path.join(source, CONFIG)):
        raise CompileError(
            f"{source} is a folder without {CONFIG}. Give a folder from transformers' "
            f"save_pretrained or timm's save_for_hf, {HUB_PREFIX}OWNER/NAME, or a model's file."
        )
    with reading(f"Cannot find or read the model {source}"):
        stated, _ = transformers.PreTrainedConfig.get_config_dict(name)
        if "auto_map" not in stated or stated.get("model_type") in transformers.CONFIG_MAPPING:
            return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    raise CompileError(
        f"{source} comes with code of its own, which castiron does not run. If you trust it, load "
        "it in Python with trust_remote_code=True, and call castiron.compile(model.eval(), (x,))."
    )


def model_class(config: Any) -> Any:
    """The class that saved the weights, if transformers has it."""
    if not config.architectures:
        found = transformers.MODEL_MAPPING.get(type(config), None)
        return found[0] if isinstance(found, tuple) else found
    found = getattr(transformers, str(config.architectures[0]), None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def kind_of(source: str) -> HubKind:
    """A kind that castiron cannot take by name is named, and refused."""
    config = read_config(source)
    if _is_decoder(config):
        return HubKind.CAUSAL
    if (kind := model_class(config)) is None:
        raise CompileError(
            f"{source} is a {config.model_type} model, and transformers has no class for its "
            f"architectures, {config.architectures}. Upgrade transformers, or load the model in "
            "Python, and call castiron.compile(model.eval(), (x,))."
        )
    if found := _transducer_kind(config, kind):
        return found
    what = _what_it_is(config, kind)
    if what is None:
        return HubKind.IMAGE
    if what == _CLASSIFIER and _is_cross_encoder(config, kind):
        return HubKind.RERANKING
    if what == _ENCODER and kind.__name__.endswith("Model") and not kind.can_generate():  # no head
        return HubKind.EMBEDDING
    part = "model.get_encoder()" if config.is_encoder_decoder else "model"
    rest = " Its decoder needs a call of its own." if config.is_encoder_decoder else ""
    raise CompileError(
        f"{source} is {what}, a {config.model_type} model: it is not a decoder that continues "
        "text or its PEFT adapter, an encoder-decoder that writes text, or a model for images "
        "alone, embeddings, reranking or transcription, which castiron takes by name. Compile it "
        "in Python, with example inputs from its tokenizer or processor:\n"
        f"  model = transformers.{kind.__name__}.from_pretrained("
        f"{source.removeprefix(HUB_PREFIX)!r})\n"
        f"  program = castiron.compile({part}, kwargs=dict(inputs))\n"
        f"Add dynamic_shapes for inputs of other sizes.{rest}"
    )


def _transducer_kind(config: Any, kind: Any) -> HubKind | None:
    """For a model that turns speech or a text into another text."""

    def is_for(task: Any) -> bool:
        """Some encoder-decoders are saved as their body, whose head is tied to its embedding."""
        is_body = config.is_encoder_decoder and kind.__name__.endswith("Model")
        return type(config) in task and (is_body or kind is task[type(config)])

    if is_for(transformers.MODEL_FOR_CTC_MAPPING):
        return HubKind.SPEECH
    if not config.is_encoder_decoder or kind.__name__.endswith("EncoderModel"):
        return None
    if kind.main_input_name == "input_ids":
        is_for_text = is_for(transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
        return HubKind.ENCODER_DECODER if is_for_text else None
    return HubKind.SPEECH if is_for(transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING) else None


def _is_decoder(config: Any) -> bool:
    """BERT and its kin have a causal head too, which their weights were not trained for."""
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_masked and not any(getattr(config, flag, False) for flag in ("is_decoder", "causal")):
        return False
    if any(name.endswith("Classification") for name in config.architectures or ()):
        return False
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return has_head and not config.is_encoder_decoder


def _is_cross_encoder(config: Any, kind: Any) -> bool:
    """It gives a pair of texts one score, or else sentence-transformers saved it."""
    marks = ("sentence_transformers", "sbert_ce_default_activation_function")
    is_marked = any(hasattr(config, mark) for mark in marks)
    return kind.__name__.endswith("SequenceClassification") and (
        config.num_labels == 1 or is_marked
    )


def _what_it_is(config: Any, kind: Any) -> str | None:
    """None for a model that takes just an image."""
    stated = kind.input_modalities
    inputs = {stated} if isinstance(stated, str) else set(stated)
    if "audio" in inputs or kind.main_input_name in ("input_values", "input_features"):
        return "for speech or audio"
    if "text" not in (outputs := getattr(kind, "output_modalities", "text")) and "audio" in outputs:
        return "for making sound"
    if "video" in inputs and "text" not in inputs:
        return "for video"
    if kind.main_input_name == "pixel_values" and not kind.can_generate():
        return "for images and text" if inputs >= {"image", "text"} else None
    if "image" in inputs:
        return "for images and text" if "text" in inputs else f"for {kind.main_input_name}"
    if kind.main_input_name != "input_ids" or "text" not in inputs:
        return f"for {' and '.join(sorted(inputs - {'text'})) or kind.main_input_name}"
    if kind.__name__.endswith("Classification"):
        return _CLASSIFIER
    return "an encoder-decoder for text" if config.is_encoder_decoder else _ENCODER


@contextlib.contextmanager
def reading(problem: str, library: str = "transformers") -> Iterator[None]:
    switches: Any = transformers.logging
    hides_progress = switches.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hides_progress:
        switches.disable_progress_bar()
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise CompileError(f"{problem}. {library} said: {summary(error)}") from error
    finally:
        if hides_progress:
            switches.enable_progress_bar()
