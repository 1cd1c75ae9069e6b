"""The reference models as `.pte` files. They take minutes, so pytest must be given this file."""

import pytest
from checking import assert_same, eager

import castiron
from benchmarks.models import MODELS
from benchmarks.results import select
from castiron._reference.answers import decibels
from interop.pte.lowering import first_method, run


@pytest.mark.parametrize("name", MODELS)
def test_reference_model(name, tmp_path):
    reference, path = MODELS[name], tmp_path / "model.pte"
    model, unseen = reference.build(), reference.inputs(1)
    castiron.export(model, reference.inputs(0), outputs=reference.outputs, to="pte", path=path)
    method = first_method(path)
    print(name, method.delegates, method.operators)
    assert not {"aten::convolution.out", "aten::addmm.out"} & set(method.operators)
    assert_same(run(path, unseen)[0], tuple(select(eager(model, *unseen), reference.outputs)))


def test_mobilenetv2_in_int8(tmp_path):
    reference, path = MODELS["mobilenetv2"], tmp_path / "model.pte"
    model, (unseen, *data) = reference.build(), map(reference.inputs, range(5))
    castiron.export(model, data[0], to="pte", path=path, quantize="int8", calibration=data)
    assert first_method(path).operators == {}
    found = decibels(run(path, unseen)[0][0].numpy(), eager(model, *unseen).numpy())
    print(f"{found:.1f} dB")
    assert found > 20
