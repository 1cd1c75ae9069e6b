"""Runs the compiler stage by stage, so that one export serves several targets."""

import copy

import numpy as np
import torch
from checking import Function, assert_same
from torch import nn

from castiron._backends.cpu import targets
from castiron._backends.cpu.build import generate, link, schedule
from castiron._backends.cpu.codegen.weights import WeightStore
from castiron._backends.cpu.targets import Options
from castiron._format.bundle import Bundle
from castiron._frontends.torch.capture import capture
from castiron._frontends.torch.sources import open_source, quiet_torch
from castiron._passes.optimise import optimise
from castiron._runtime.program import from_bundle, poison
from castiron._support.dump import Dump

TARGETS = targets.resolve(["x86_64-v4", "x86_64-v3", "generic"])


def name_of(target):
    return target.name


def captured(model, *args):
    """`model` is a module or a function."""
    model = model if isinstance(model, nn.Module) else Function(model)
    with quiet_torch():
        return capture([open_source(model, args, None)], None)[0]


def optimised(capture):
    return optimise(capture.graph, Dump())


def plan_of(graph, target, strict_math=False):
    return schedule([graph], Options(target, strict_math))[0]


def planned(model, *args, target=TARGETS[1], strict_math=False):
    return plan_of(optimised(captured(model, *args)), target, strict_math)


def runnable(target):
    """The target itself, or its plans and vector width in instructions that this CPU has."""
    return target if targets.runs_here(target) else target.emulated_on(targets.native())


def bundled(capture, target, strict_math=False):
    options = Options(target, strict_math)
    return bundle_of(optimised(capture), capture.method("forward"), options)


def bundle_of(graph, method, options):
    code = generate([graph], options, Dump(), lambda _: None, WeightStore())
    return Bundle((method,), (link(code, options, lambda _: None),), code.state, "tests")


def run_poisoned(bundle, args, threads=1):
    program = from_bundle(bundle, threads)
    poison(program)
    return program(*copy.deepcopy(args))


def run_at_every_thread_count(bundle, args):
    """Return the outputs, a flat tuple, having checked that their bits never vary."""
    first = run_poisoned(bundle, args)
    for threads in range(2, 6):
        again = run_poisoned(bundle, args, threads)
        for place, (ours, theirs) in enumerate(zip(again, first, strict=True)):
            same = np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()
            assert same, f"output {place} differs at {threads} threads"
    return first


def assert_each_same(got, want, names):
    for ours, theirs, name in zip(got, want, names, strict=True):
        try:
            assert_same(torch.as_tensor(ours), theirs)
        except AssertionError as failure:
            raise AssertionError(f"{name}: {failure}") from None
