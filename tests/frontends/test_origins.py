"""Whose source line names a layer."""

import runpy
import sysconfig

import pytest
import sympy
import torch
from checking import layers
from torch import fx, nn

import castiron
from castiron._frontends.torch.origins import origin_of

USER, SITE = "/home/me/ml-packages/net.py", "/opt/venv/lib/python3.12/site-packages"
TIMM, TORCH = f"{SITE}/timm/layers/mlp.py", f"{SITE}/torch/nn/modules/linear.py"
OURS, PYTHONS = castiron.__file__, f"{sysconfig.get_path('stdlib')}/contextlib.py"

BLOCK = """from torch import nn
class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x)
"""


@pytest.mark.parametrize(
    ("files", "source"),
    [
        ([USER, TIMM, USER, PYTHONS, TIMM, TORCH], "net.py:2"),
        ([OURS, TIMM, TIMM, OURS, TORCH], "mlp.py:2"),
        ([TORCH, TORCH, "<eval_with_key>.1"], "linear.py:1"),
        ([], ""),
    ],
)
def test_the_innermost_line_of_the_closest_owner_is_taken(files, source):
    node = fx.Graph().placeholder("x")
    frames = (f'  File "{file}", line {n}, in forward' for n, file in enumerate(files))
    node.meta["stack_trace"] = "\n".join(frames)
    assert origin_of(node).source == source


def test_a_librarys_layer_has_the_line_that_calls_it(tmp_path):
    (file := tmp_path / "site-packages" / "blocks.py").parent.mkdir()
    file.write_text(BLOCK)
    block, x = runpy.run_path(file)["Block"](4, 4).eval(), torch.ones(2, 4)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = block

        def forward(self, x):
            return self.block(x)

    ours = f"test_origins.py:{Net.forward.__code__.co_firstlineno + 1}"
    for model, source in ((Net().eval(), ours), (block, "blocks.py:4")):
        assert layers(castiron.compile(model, (x,), verify=False))[-1].source == source


def test_a_failure_inside_sympy_is_put_down_to_the_models_line():
    class Net(nn.Module):
        def forward(self, x):
            return x * (sympy.Integer(None) if torch.compiler.is_exporting() else 2)

    with pytest.raises(castiron.CompileError, match=r"model at \S+test_origins.py") as refusal:
        castiron.compile(Net().eval(), (torch.ones(2),))
    assert "belongs to" not in str(refusal.value)
