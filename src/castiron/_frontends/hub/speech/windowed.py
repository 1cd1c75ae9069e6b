"""Captures an encoder-decoder that hears a window of log-mel features at a time, as Whisper does.

Its methods are `features`, `encode`, `prefill` for many tokens, and `decode` for one.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.export import Dim
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from castiron._frontends.hub import pretrained
from castiron._frontends.hub.seq2seq.agreement import Agreement, seeded_tokens
from castiron._frontends.hub.seq2seq.capturing import (
    capture_step,
    for_one_token,
    sharing_state,
    with_paths,
)
from castiron._frontends.hub.seq2seq.loading import (
    OTHER_ANSWERS,
    Captured,
    refusal,
    start_token,
    stepping,
)
from castiron._frontends.hub.seq2seq.steps import Continue, Encode, Layout
from castiron._frontends.hub.speech.extractors import LogMel, load_extractor, log_mel_of, probe
from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.size_coverage import capture_model
from castiron._quantise.exact_halves import FEW_ROWS
from castiron._support.errors import CompileError
from castiron.speech._contents import WhisperContents

FRONT_END = "feature_extractor"  # as a module's path

_PROTOCOL = """compression_ratio_threshold condition_on_prev_tokens forced_decoder_ids
    is_multilingual lang_to_id language logprob_threshold max_initial_timestamp_index
    no_speech_threshold no_timestamps_token_id prev_sot_token_id return_timestamps task
    task_to_id""".split()


def capture_methods(source: str, config: Any, cache_type: str) -> Captured:
    extractor = load_extractor(source)
    if (log_mel := log_mel_of(extractor)) is None:
        reason = f"its {type(extractor).__name__} does not give windows of log-mel features"
        raise refusal(source, config, reason)
    tokenizer = pretrained.load_tokenizer(source)
    model = pretrained.load_weights(source, config, transformers.AutoModelForSpeechSeq2Seq)
    start, protocol, notes = start_token(source, model), _protocol(source, model), []
    framing, context = log_mel.framing, config.max_target_positions
    as_text = pretrained.take_contents(model, tokenizer, context)
    settings: dict[str, Any] = as_text.settings | {"eos_token_id": as_text.stop_tokens}
    if (beams := settings.pop("num_beams", 1)) > 1:
        notes.append(f"The model's generation config asks for {beams} beams, and gets one.")

    samples = torch.from_numpy(probe(framing.samples))
    sound = (samples, torch.tensor(framing.frames - 3), torch.tensor(-10.0))
    features, text = log_mel(*sound)[0].contiguous(), seeded_tokens(model, 6)
    text[0] = start
    with stepping(source, config):
        layout = Layout.of(model, features, start)
        encode, step = Encode(model, layout, start), Continue(model, layout)
        agreement = Agreement(model, features, text, lambda method: _read(method, features, text))
        steps = {"encode": encode, "prefill": step, "decode": step}
        if not agreement.holds_for(steps, layout.zeros(len(text), None, torch.float32)):
            raise refusal(source, config, OTHER_ANSWERS)

    chunk = min(FEW_ROWS, context // 2)  # so that prefill and decode share their weights
    cache = layout.zeros(context, None, getattr(torch, cache_type))
    sizes = ({0: Dim.DYNAMIC(min=1, max=chunk)}, Dim.DYNAMIC(min=0, max=context - 1))
    prefill = capture_step(step, (text[1:4], 2), sizes, cache)
    methods = {
        "encode": capture_step(encode, (features,), (None,), cache),
        "prefill": prefill,
        "decode": for_one_token(prefill, text[1:2], 3),
        "features": _front_end(log_mel, sound),
    }
    contents = WhisperContents(
        extractor.sampling_rate,
        as_text.tokenizer,
        framing,
        framing.frames // layout.encoded[1],
        context,
        start,
        settings,
        protocol,
        TO_LANGUAGE_CODE if "lang_to_id" in protocol else {},
    )
    return Captured(sharing_state(methods), contents.attachments(), agreement.check, notes)


def _protocol(source: str, model: Any) -> dict[str, Any]:
    stated = {name: getattr(model.generation_config, name, None) for name in _PROTOCOL}
    forced = stated["forced_decoder_ids"] or getattr(model.config, "forced_decoder_ids", None)
    if forced and [place for place, _ in forced] != list(range(1, len(forced) + 1)):
        raise CompileError(
            f"The forced_decoder_ids of {source} must be for the places from 1 on, with no gap."
        )
    stated["forced_decoder_ids"] = forced
    return {name: value for name, value in stated.items() if value is not None}


def _front_end(log_mel: LogMel, example: tuple[Tensor, ...]) -> TorchModel:
    method = with_paths(capture_model(log_mel, example, None, None, None), lambda _: FRONT_END)
    return replace(method, signature=replace(method.signature, output_names=("features", "peak")))


def _read(
    method: Callable[[str], Any], features: Tensor, text: Tensor
) -> Iterator[tuple[int, Tensor]]:
    yield 0, method("encode")(features)
    yield 3, method("prefill")(text[1:4], 1)
    for at in range(4, len(text)):
        yield at, method("decode")(text[at : at + 1], at)
