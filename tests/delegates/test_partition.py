"""Which nodes go where. Nothing is compiled here."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
from checking import assert_same, eager
from random_programs import RandomProgram
from random_steps import MIXES
from stages import captured

import castiron
from castiron._ir.delegated import Delegated
from castiron._reference.interpreter import interpret
from castiron.delegates import OnnxRuntime, TensorRT
from castiron.delegates._partition import in_stages
from castiron.delegates._placing import place
from delegates.models import BiFPN, levels


def in_this_process(**options):
    @dataclass(frozen=True)
    class Local(OnnxRuntime):
        pass

    return Local(**options)


def stages(function, refused):
    graph = captured(function, torch.randn(4)).graph
    accepted = {node for node in graph.nodes if node.op.name != refused}
    return [" ".join(node.op.name for node in stage) for stage in in_stages(graph, accepted)]


def test_a_region_gathers_all_that_does_not_wait_for_castiron():
    def function(x):
        return x.sin().exp() + x.cos() * x.tanh().exp()

    assert stages(function, "exp") == ["", "sin cos tanh", "exp exp", "mul add"]


def test_nothing_moves_in_front_of_a_check():
    def function(x):
        y = x.sin()
        return y[y > 0], x.cos()

    found = stages(function, "nonzero")
    assert "sin" in found[1] and found[2] == "nonzero" and "cos" in found[3]


@pytest.mark.parametrize("seed", range(4))
def test_any_cut_of_a_random_program_keeps_its_answers(seed):
    drawn = RandomProgram(("cut", seed), MIXES["images"])
    capture = captured(drawn.model(), *copy.deepcopy(drawn.args))
    graph = replace(capture.graph, writes=())
    names = list(dict.fromkeys(node.op.name for node in graph.nodes))
    delegate = in_this_process(keep_operators=names[1::2], min_block_size=1)
    graph, _ = place(graph, capture, delegate)
    left = {node.op.name for node in graph.nodes if not isinstance(node.op, Delegated)}
    assert left == set(names[1::2])
    tensors = interpret(graph, drawn.args)
    assert_same(tuple(map(tensors.get, graph.outputs)), eager(drawn.model(), *drawn.args))


@pytest.fixture(scope="module")
def bifpn():
    return captured(BiFPN(), *levels())


def test_a_dry_run_says_what_goes_where_and_why_with_no_gpu(bifpn):
    options = {"keep_modules": ["fuse.1"], "keep_operators": ["max_pool", "aten.add"]}
    graph, report = place(bifpn.graph, bifpn, TensorRT(dry_run=True, min_block_size=8, **options))
    assert graph is bifpn.graph
    for line in [
        "tensorrt would run 14 of 32 operators, 16% of the arithmetic, in 1 region.",
        "keep_operators names 'aten.add', but the operators are: resize, mul, add",
        "  region 1, from forward (models.py:",
        "  silu, conv, batch_norm: keep_modules names it\n    in fuse.1.0 (models.py:",
        "  max_pool: keep_operators names it",
        "its region is smaller than min_block_size, 8",
    ]:
        assert line in report


def test_require_full_lists_what_would_stay():
    capture = captured(lambda x: x.exp().lgamma(), torch.rand(3))
    with pytest.raises(castiron.CompileError, match=r"lgamma: ONNX has no such operator\n +in "):
        place(capture.graph, capture, OnnxRuntime(require_full=True))


@pytest.mark.parametrize(
    ("delegates", "message"),
    [
        ("onnxruntime", "is a list of Delegates"),
        (["cuda"], "no delegate 'cuda'. Choose from: "),
        (['onnxruntime={"block": 2}'], "unexpected keyword argument 'block'"),
        (['onnxruntime={"keep_modules": "head"}'], "list names"),
        (['onnxruntime={"keep_modules": ["head"]}'], "no layer of the model is in that module"),
        (['onnxruntime={"providers": ["Abacus"]}'], "has no Abacus, only .*CPUExecutionProvider"),
        (['onnxruntime={"providers": "CPUExecutionProvider"}'], "providers lists names"),
        (['onnxruntime={"dry_run": "false"}'], "true or false"),
        (['qnn={"options": 3}'], "options maps names"),
        (['tensorrt={"precision": "int8"}'], "float32 or float16"),
    ],
)
def test_wrong_options(delegates, message):
    with pytest.raises(castiron.CompileError, match=message):
        castiron.compile(torch.nn.ReLU().eval(), (torch.randn(2),), delegates=delegates)
