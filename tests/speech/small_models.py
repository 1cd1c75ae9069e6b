"""Seeded speech models, saved with their processors, and sounds for them."""

import json

import numpy as np
import torch
import transformers

from harness.tokens import tokenizer_of_bytes

RATE = 16000
WINDOW = 2 * RATE
LANGUAGES = ("en", "de", "fr")
_SPECIAL = "endoftext startoftranscript en de fr translate transcribe startofprev nospeech"
_SPECIAL = [f"<|{name}|>" for name in (*_SPECIAL.split(), "notimestamps")]
ID = {name.strip("<|>"): 256 + place for place, name in enumerate(_SPECIAL)}


def sound(seconds, seed=0, rate=RATE):
    """Notes of several pitches and loudnesses, which fade in and out. Any rate has the same."""
    random, time = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    note, within = np.divmod(4 * time, 1)
    pitch, loudness = random.uniform([100, 0.05], [2500, 0.6], (int(4 * seconds) + 1, 2)).T
    note = note.astype(int)
    wave = loudness[note] * np.sin(np.pi * within) ** 2 * np.sin(2 * np.pi * pitch[note] * time)
    return wave.astype(np.float32)


def save_whisper(folder):
    """It hears 2 s at a time. Weights this large make each token depend on the sound."""
    tokenizer = tokenizer_of_bytes()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(101)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=2)
    extractor.save_pretrained(folder)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ID["endoftext"])
    ends["decoder_start_token_id"] = ID["startoftranscript"]
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        vocab_size=tokenizer.get_vocab_size(),
        num_mel_bins=16,
        d_model=32,
        max_source_positions=100,
        max_target_positions=40,
        init_std=0.3,
        tie_word_embeddings=False,
        **{f"{part}_{name}": x for part in ("encoder", "decoder") for name, x in sizes.items()},
        **ends,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.model.decoder.half().float()  # as OpenAI's weights are, but for the output layer
    model.generation_config = transformers.GenerationConfig(
        max_length=16,
        begin_suppress_tokens=[220, ID["endoftext"]],
        suppress_tokens=[*range(0, 256, 3), *range(ID["startoftranscript"], ID["notimestamps"])],
        forced_decoder_ids=[[1, None], [2, ID["transcribe"]]],
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ID[code] for code in LANGUAGES},
        task_to_id={task: ID[task] for task in ("transcribe", "translate")},
        no_timestamps_token_id=ID["notimestamps"],
        prev_sot_token_id=ID["startofprev"],
        max_initial_timestamp_index=10,
        **ends,
    )
    model.save_pretrained(folder)
    return model, extractor, tokenizer


def save_ctc(folder, kind="wav2vec2", **settings):
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONS'"]
    (folder / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    tokenizer.save_pretrained(folder)
    extractor = transformers.Wav2Vec2FeatureExtractor()
    extractor.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(tokens),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=24,
        conv_dim=(8, 8),
        conv_stride=(40, 40),
        conv_kernel=(40, 20),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.3,
        **settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCTC.from_config(config).eval()
    # Like wav2vec2-base-960h, it is saved without what only training reads.
    weights = {k: v for k, v in model.state_dict().items() if "masked_spec_embed" not in k}
    model.save_pretrained(folder, state_dict=weights)
    return model, extractor, tokenizer
