"""A PEFT adapter is merged into its base, and MXFP4 weights are widened."""

import json

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import castiron
from castiron._frontends.hub import pretrained
from castiron._frontends.hub.repository import hub_kind
from castiron._support.hub import HubKind
from llm.small_models import save_model, save_tokenizer
from sweep.causal import seeded

PROMPT = torch.arange(20, 40)[None]


def adapt(folder, config, to="adapter"):
    save_model(base := folder / "base", "llama")
    save_tokenizer(base)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    for weight in (x for x in model.parameters() if x.requires_grad):
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder / to)
    return model.eval()


@pytest.mark.parametrize(
    ("config", "to"),
    [
        (peft.LoraConfig(target_modules="all-linear", use_rslora=True, use_dora=True), "adapter"),
        (peft.LoraConfig(target_modules=["embed_tokens", "v_proj"]), "adapter"),  # it is tied
        (peft.LoraConfig(modules_to_save=["lm_head"]), "adapter"),
        (peft.LoraConfig(), "base"),
        (peft.IA3Config(), "adapter"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_the_merged_model_gives_the_adapters_answers(tmp_path, config, to):
    adapted = adapt(tmp_path, config, to)
    assert hub_kind(tmp_path / to) is HubKind.CAUSAL
    model, contents = pretrained.load(str(tmp_path / to), None)
    assert contents.chat_template and not any("lora" in name for name in model.state_dict())
    assert torch.allclose(model(PROMPT).logits, want := adapted(PROMPT).logits, atol=1e-3)
    with adapted.disable_adapter():
        assert not torch.allclose(adapted(PROMPT).logits, want, atol=0.1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_an_adapter_and_its_base_are_found_by_their_names_on_the_hub(tmp_path, monkeypatch):
    adapted, commit = adapt(tmp_path, peft.LoraConfig()), "0" * 40
    config = json.loads((path := tmp_path / "adapter/adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": "owner/base"}))
    for name in ("adapter", "base"):  # as the client keeps what it has downloaded
        for part in ("refs", "snapshots"):
            (tmp_path / f"models--owner--{name}/{part}").mkdir(parents=True)
        (tmp_path / f"models--owner--{name}/refs/main").write_text(commit)
        (tmp_path / name).rename(tmp_path / f"models--owner--{name}/snapshots/{commit}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert hub_kind("hf:owner/adapter") is HubKind.CAUSAL
    model, _ = pretrained.load("hf:owner/adapter", None)
    assert torch.allclose(model(PROMPT).logits, adapted(PROMPT).logits, atol=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_merged_is_refused(tmp_path):
    def refused(cause):
        with pytest.raises(castiron.CompileError, match=cause):
            castiron.compile(tmp_path / "adapter")

    adapt(tmp_path, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    refused("PROMPT_TUNING adapter that cannot be merged")
    adapt(tmp_path, peft.LoraConfig())
    weights = tmp_path / "adapter/adapter_model.safetensors"
    save_file(dict(list(load_file(weights).items())[1:]), weights)
    refused("does not fit its base model")
    weights.unlink()
    refused("without its weights")
    (tmp_path / "base").rename(tmp_path / "moved")
    refused("Correct base_model_name_or_path")


def test_experts_in_mxfp4_are_widened(tmp_path):
    seeded.save_model(tmp_path, "gpt_oss", intermediate_size=32)
    tensors = load_file(file := tmp_path / "model.safetensors")
    for name in [x for x in tensors if x.endswith(("gate_up_proj", "down_proj"))]:
        experts, _, outputs = tensors.pop(name).shape
        # The nibbles 2 and 13 are 1 and -3, and the scale is 2 ** (126 - 127).
        tensors[f"{name}_blocks"] = torch.full((experts, outputs, 1, 16), 0xD2, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, 1), 126, dtype=torch.uint8)
    save_file(tensors, file, {"format": "pt"})
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    weight = pretrained.load(str(tmp_path), None)[0].model.layers[1].mlp.experts.down_proj
    assert weight.dtype == torch.float32 and weight[3, :4, 5].tolist() == [0.5, -1.5, 0.5, -1.5]
