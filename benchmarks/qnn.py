"""Check the QNN delegate on this host.

It needs `pip install onnxruntime-qnn`, whose libraries have Qualcomm's own licence.
"""

import sys

import torch

import castiron
from benchmarks.models import MODELS
from benchmarks.options import parse_models
from castiron._reference.answers import decibels
from castiron._runtime.program import describe, run_ports
from castiron.delegates import Qnn


def mobilenetv2():
    reference = MODELS["mobilenetv2"]
    return reference.build(), list(map(reference.inputs, range(6))), "int8"


def llama():
    from transformers import LlamaConfig, LlamaModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 160, "vocab_size": 256}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaModel(LlamaConfig(**sizes, **counts, use_cache=False)).eval()
    return model, [(torch.randint(256, (1, 16)),) for _ in range(6)], "16a4w"


_BUILDERS = {"mobilenetv2": mobilenetv2, "llama": llama}


def check(name: str) -> bool:
    """Two right implementations drift apart by about the quantisation's own noise."""
    model, (unseen, *data), scheme = _BUILDERS[name]()
    options = {"quantize": scheme, "calibration": data}
    delegated = castiron.compile(model, data[0], delegates=[Qnn()], **options)
    plain = castiron.compile(model, data[0], verify=False, **options)
    (theirs,), (ours,) = (run_ports(program, unseen) for program in (delegated, plain))
    with torch.no_grad():
        exact = model(*unseen)[0].numpy().reshape(ours.shape)
    layers = describe(delegated).routines[0].layers
    share = sum(x.flops for x in layers if x.kernel == "delegate qnn") / sum(
        x.flops for x in layers
    )
    print(
        f"{name} in {scheme}: QNN does {share:.0%} of the arithmetic, and is "
        f"{decibels(theirs, ours):.1f} dB from castiron. Against float32, QNN has "
        f"{decibels(theirs, exact):.1f} dB and castiron {decibels(ours, exact):.1f}."
    )
    return share > 0.9 and decibels(theirs, exact) > decibels(ours, exact) - 3


if __name__ == "__main__":
    passed = list(map(check, parse_models("benchmarks.qnn", __doc__, _BUILDERS)))
    sys.exit(not all(passed))
