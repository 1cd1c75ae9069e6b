"""The estimate for many cores: its arithmetic, and that it times a program's real tasks."""

import pytest
import torch
from torch import nn

import castiron
from benchmarks.cores import Step, estimate, models_table, time_tasks


def even(count, afresh=1.0):
    return Step("step", [1.0] * count, [afresh] * count)


@pytest.mark.parametrize(
    ("step", "parts"),
    [
        (even(0), (0, 0, 0, 0, 0)),
        (even(1), (1, 3, 0, 0, 0)),  # the caller runs it, with no barrier
        (even(2), (2, 0, 2, 0, 2)),
        (even(8), (8, 0, 0, 0, 2)),
        (even(9), (9, 0, 3, 0, 2)),
        (even(8, afresh=1.5), (8, 0, 0, 2, 2)),  # each core's first task
        # The first core is busy with task 0 until 5, so another steals task 1.
        (Step("uneven", [5.0] + [1.0] * 7, [5.0] + [1.0] * 7), (12, 0, 8, 0, 2)),
    ],
)
def test_the_time_of_four_cores_is_accounted_for(step, parts):
    assert estimate(step, cores=4, barrier=0.5).parts == pytest.approx(parts)


def test_a_model_weighs_its_steps_by_their_time():
    steps = [estimate(step, cores=4, barrier=0.5) for step in (even(1), even(14))]
    cells = models_table({"net": steps}).splitlines()[-1].replace("|", " ").split()
    assert cells == ["net", "2", "15", "15000.0", "68%", "14%", "9%", "0%", "9%"]


def test_small_layers_have_tasks_for_sixteen_cores(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(64, 384, 1),
        nn.Conv2d(384, 384, 3, padding=1, groups=384),
        nn.Conv2d(384, 64, 1),
        nn.ReLU(),
        nn.Conv2d(64, 128, 3, padding=1),
    )
    x = torch.rand(1, 64, 28, 28)
    castiron.compile(model.eval(), (x,)).save(path := tmp_path / "model.iron")
    steps = time_tasks(castiron.load(path, threads=1), [x.numpy()])
    counts = [
        len(step.in_order)
        for step in steps
        if any(kernel in step.name for kernel in ("gemm", "depthwise", "winograd"))
    ]
    assert len(counts) >= 2 and min(counts) >= 14
