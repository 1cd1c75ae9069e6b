"""Seeded image models of a few layers, saved as the Hub holds them."""

import timm
import torch
import transformers

NAMES = ["cat", "dog", "café\x1b[31m", "bird", "fish", "frog", "newt"]


def save_timm(folder, channels=3, **config):
    torch.manual_seed(0)
    arguments = {"num_classes": len(NAMES), "in_chans": channels}
    model = timm.create_model("test_resnet", zero_init_last=False, **arguments)
    torch.optim.swa_utils.update_bn([torch.randn(4, channels, 48, 48)], model)
    model.pretrained_cfg |= {"input_size": (channels, 48, 48), "crop_pct": 0.9} | config
    timm.models.save_for_hf(
        model, folder, {"label_names": NAMES}, arguments, safe_serialization=True
    )
    return model.eval()


def save_vit(folder, kind="ViTForImageClassification", **settings):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        **{"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
        **{"intermediate_size": 16, "image_size": 32, "patch_size": 8, "initializer_range": 0.3},
        id2label=dict(enumerate(NAMES)),
        **settings,
    )
    model = getattr(transformers, kind)(config).eval()
    model.save_pretrained(folder)
    transformers.ViTImageProcessorPil(size=32).save_pretrained(folder)
    return model


def save_detr(folder):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"]
    )
    config = transformers.DetrConfig(
        backbone_config=backbone,
        **{"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 5},
        **{"encoder_attention_heads": 2, "decoder_attention_heads": 2},
        **{"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.2},
        id2label=dict(enumerate(NAMES)),
    )
    model = transformers.DetrForObjectDetection(config).eval()
    model.save_pretrained(folder)
    size = {"shortest_edge": 96, "longest_edge": 160}
    transformers.DetrImageProcessorPil(size=size).save_pretrained(folder)
    return model
