"""Takes one model through castiron as a user would, and then through ONNX Runtime."""

import traceback
from dataclasses import replace

import torch

import castiron
from benchmarks.results import flatten
from castiron._frontends.torch.sources import copy_module
from harness.timing import cpu_seconds, timed
from sweep import peer, workloads
from sweep.catalogue import Entry
from sweep.oracle import EXAMPLE_SEED, Oracle
from sweep.profile import write_profile
from sweep.records import IRON, PROFILE, Check, Outcome, Peer, folder_of
from sweep.workloads import Workload


def run(entry: Entry) -> None:
    """Save each record as soon as it is known, since what follows may kill the process."""
    folder = folder_of(entry)
    try:
        workload = workloads.build(entry)
        oracle = Oracle(workload)
    except Exception as failure:
        _failed(Outcome.NOT_BUILT, failure).save(entry)
        return
    shape = "×".join(map(str, oracle.inputs[0].shape[1:]))  # noqa: RUF001
    check = replace(_check(entry, workload, oracle), shape=shape, contrast=oracle.contrast())
    oracle.save(folder)
    check.save(entry)
    if check.outcome != Outcome.PASSES:
        return
    write_profile(folder / IRON, [x.numpy() for x in oracle.inputs], folder / PROFILE)
    if (known := Peer.load(entry)) is None:
        Peer(failure="its export crashed or hung").save(entry)
        peer.convert(workload, oracle, folder).save(entry)
    elif known.exporter:
        peer.recheck(known, oracle, folder).save(entry)
    oracle.save(folder)


def _check(entry: Entry, workload: Workload, oracle: Oracle) -> Check:
    path = folder_of(entry) / IRON
    try:
        call = workload.model, *workload.arguments(workload.draw(EXAMPLE_SEED))
        seconds, _ = timed(lambda: castiron.compile(*call).save(path), cpu_seconds)
        args, kwargs = workload.arguments(oracle.inputs)
        result = castiron.load(path)(*args, **kwargs)
    except castiron.VerifyError as failure:
        return _failed(Outcome.CRASHED if failure.__cause__ else Outcome.WRONG, failure)
    except castiron.InternalError as failure:
        return _failed(Outcome.CRASHED, failure)
    except castiron.CompileError as failure:
        exports = failure.__cause__ is None or _exports(workload)
        return _failed(Outcome.REFUSED if exports else Outcome.EXPORT_FAILS, failure)
    except Exception as failure:
        return _failed(Outcome.CRASHED, failure)
    same, error = oracle.check([tensor.numpy() for tensor in flatten(result)])
    if not same:
        return Check(Outcome.WRONG, "It differs on the second input.", error=error)
    return Check(Outcome.PASSES, error=error, compile_seconds=seconds)


def _exports(workload: Workload) -> bool:
    """Only torch.export's own word takes a model out of the count."""
    arguments = workload.arguments(workload.draw(EXAMPLE_SEED))
    try:
        torch.export.export(copy_module(workload.model), *arguments)
    except Exception:
        return False
    return True


def _failed(outcome: Outcome, failure: Exception) -> Check:
    traceback.print_exception(failure)
    kind = "" if isinstance(failure, castiron.Error) else f"{type(failure).__name__}: "
    return Check(outcome, f"{kind}{failure}")
