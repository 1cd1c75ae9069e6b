"""Time torch.compile's castiron backend against eager PyTorch, Inductor and castiron.compile."""

import sys
from functools import partial

import torch
from torchao import quantization as ao

import castiron
from benchmarks.models import MODELS
from benchmarks.options import common_parser, thread_count
from castiron._reference.torch_private import plain_tensors
from castiron._torch_compile.snapshot import Snapshot
from harness.cli import progress, publish
from harness.markdown import table
from harness.timing import medians

_ENGINES = {
    "eager": lambda model, inputs, target: model,
    "inductor": lambda model, inputs, target: torch.compile(model, options={"freezing": True}),
    "backend": lambda model, inputs, target: torch.compile(
        model, backend="castiron", options={"target": target}
    ),
    "program": lambda model, inputs, target: castiron.compile(model, inputs, target=target),
}
_INT4 = {"weight_dtype": torch.int4}
_TORCHAO = {
    "float32": None,
    "int8-weights": ao.Int8WeightOnlyConfig,
    "int4-weights": partial(ao.IntxWeightOnlyConfig, **_INT4, granularity=ao.PerGroup(32)),
    "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig,
    "int4-dynamic": partial(ao.Int8DynamicActivationIntxWeightConfig, **_INT4),
}


def main() -> int:
    parser = common_parser(
        "benchmarks.torch_compile", __doc__, default_models=["mobilenetv2", "distilbert"]
    )
    parser.add_argument("--engines", nargs="+", choices=_ENGINES, default=list(_ENGINES))
    parser.add_argument("--torchao", nargs="+", choices=_TORCHAO, default=["float32"])
    parser.add_argument("--seconds", type=float, default=5, help="for each row (default: 5)")
    parser.add_argument("--threads", type=thread_count, help="default: PyTorch's")
    options = parser.parse_args()
    if options.threads:
        torch.set_num_threads(options.threads)

    rows = [_row(name, scheme, options) for name in options.models for scheme in options.torchao]
    cells = [[f"{x:.2f}" if isinstance(x, float) else x for x in row.values()] for row in rows]
    publish(options, [table(rows[0], cells)], rows)
    return 0


@torch.no_grad()
def _row(name, scheme, options):
    model, inputs = MODELS[name].build(), MODELS[name].inputs()
    if config := _TORCHAO[scheme]:
        ao.quantize_(model, config())
    torch.compiler.reset()
    calls = {}
    for engine in options.engines:
        progress(f"{name}, {scheme}: {engine}")
        calls[engine] = partial(_ENGINES[engine](model, inputs, options.target), *inputs)
        calls[engine]()
    weights = [x for each in model.state_dict().values() for x in plain_tensors(each)]
    calls["checking weights"] = Snapshot(enumerate(weights)).changed
    times = medians(list(calls.values()), 0.2, 2, options.seconds)
    row = {"model": name, "weights": scheme, "threads": torch.get_num_threads()}
    return row | {f"{engine} ms": 1e3 * x for engine, x in zip(calls, times, strict=True)}


if __name__ == "__main__":
    sys.exit(main())
