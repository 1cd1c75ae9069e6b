"""The architectures. An entry is never dropped or swapped because of how it fares.

Each is its family's smallest variant, or one of them, at its natural input size.
"""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    library: str
    name: str
    """What the library calls it."""
    trained: bool = False

    @property
    def title(self) -> str:
        return f"{self.library}/{self.name.rpartition('/')[2]}"


# One from each module of torchvision.models and torchvision.models.segmentation.
_TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 googlenet inception_v3 maxvit_t mnasnet0_5
    mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_1 swin_t
    vgg11 vit_b_32 deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large
"""
_TIMM = """
    cait_xxs24_224 coat_lite_tiny coatnet_pico_rw_224 convit_tiny convnextv2_atto crossvit_tiny_240
    cs3darknet_focus_s davit_tiny deit_tiny_patch16_224 dla46_c dpn48b eca_botnext26ts_256
    edgenext_xx_small efficientformer_l1 efficientvit_b0 efficientvit_m0 ese_vovnet19b_slim_dw
    eva02_tiny_patch14_224 fasternet_t0 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny gernet_s
    ghostnet_050 gmlp_ti16_224 halonet_h1 hardcorenas_a hgnetv2_b0 hiera_tiny_224 hrnet_w18_small
    inception_next_atto lambda_resnet26t lcnet_035 legacy_seresnet18 legacy_xception levit_128s
    mambaout_femto mixer_s32_224 mixnet_s mobilenetv4_conv_small_035 mobilevit_xxs mvitv2_tiny
    nest_tiny nf_regnet_b0 pit_ti_224 poolformer_s12 pvt_v2_b0 repvgg_a0 res2next50 resmlp_12_224
    resnest14d rexnet_100 selecsls42 sequencer2d_s shvit_s1 skresnet18 starnet_s050 swiftformer_xs
    tiny_vit_5m_224 tresnet_m twins_svt_small visformer_tiny volo_d1_224 xcit_nano_12_p16_224
"""
_ULTRALYTICS = "yolov8n yolov8n-seg yolo11n-pose yolo11n-obb"
_MONAI = "UNet SwinUNETR"
_TRANSFORMERS = """
    google-bert/bert-base-uncased distilbert/distilbert-base-uncased google/vit-base-patch16-224
    facebook/dinov2-small facebook/detr-resnet-50 openai-community/gpt2 google-t5/t5-small
    openai/whisper-tiny facebook/wav2vec2-base-960h
"""
_AUDIO_AND_SEQUENCES = """
    VitsModel EncodecModel SpeechT5HifiGan Wav2Vec2ConformerForCTC FNetModel MambaModel
    PatchTSTForPrediction
"""
_DETECTORS = """
    fasterrcnn_mobilenet_v3_large_320_fpn maskrcnn_resnet50_fpn keypointrcnn_resnet50_fpn
    retinanet_resnet50_fpn fcos_resnet50_fpn ssd300_vgg16 ssdlite320_mobilenet_v3_large
"""
_DIFFUSERS = "UNet2DConditionModel DiTTransformer2DModel AutoencoderKL"

HUNDRED = (
    *(Entry("torchvision", name) for name in _TORCHVISION.split()),
    Entry("timm", "resnet18.a1_in1k", trained=True),
    *(Entry("timm", name) for name in _TIMM.split()),
    *(Entry("ultralytics", name) for name in _ULTRALYTICS.split()),
    *(Entry("monai", name) for name in _MONAI.split()),
    *(Entry("transformers", name, trained=True) for name in _TRANSFORMERS.split()),
)
"""The first architectures, which the published comparisons draw from."""

ENTRIES = (
    *HUNDRED,
    *(Entry("torchvision", name) for name in _DETECTORS.split()),
    *(Entry("transformers", name) for name in _AUDIO_AND_SEQUENCES.split()),
    *(Entry("diffusers", name) for name in _DIFFUSERS.split()),
)

_REFERENCE_MODELS = {
    "ultralytics/yolov8n",
    "ultralytics/yolo11n-pose",
    "torchvision/mobilenet_v2",
    "transformers/distilbert-base-uncased",
}
DRAWN = tuple(random.Random(0).sample([e for e in HUNDRED if e.title not in _REFERENCE_MODELS], 30))
"""The architectures timed against every peer. The first seed tried chose them, and it stays."""

# The benchmarks of speech and of detection time these.
_TIMED_ELSEWHERE = {
    "transformers/whisper-tiny",
    "torchvision/fasterrcnn_mobilenet_v3_large_320_fpn",
}
AUDIO = """
    openai/whisper-tiny facebook/wav2vec2-base-960h VitsModel EncodecModel SpeechT5HifiGan
    Wav2Vec2ConformerForCTC
""".split()
TEXT = """
    google-bert/bert-base-uncased distilbert/distilbert-base-uncased openai-community/gpt2
    google-t5/t5-small FNetModel MambaModel
""".split()


def _held_out() -> tuple[Entry, ...]:
    taken = _REFERENCE_MODELS | _TIMED_ELSEWHERE | {entry.title for entry in DRAWN}
    left = [entry for entry in ENTRIES if entry.title not in taken]
    audio, text = ([entry for entry in left if entry.name in names] for names in (AUDIO, TEXT))
    others = [entry for entry in left if entry not in audio + text]
    draw = random.Random(0).sample
    return *draw(audio, 3), *draw(text, 3), *draw(others, 14)


HELD_OUT = _held_out()
"""Twenty more, by the first seed too. Their profiles must not guide tuning."""
