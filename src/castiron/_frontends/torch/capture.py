"""Capture: where ATen ends. It turns a PyTorch model into a Graph and the way to call it."""

import functools
from collections.abc import Collection, Sequence

from torch import fx
from torch.export import ExportedProgram

from castiron._frontends.torch.converters.registry import register_optional
from castiron._frontends.torch.decisions import Decision
from castiron._frontends.torch.dimensions import repair_loaded_sizes
from castiron._frontends.torch.draws import with_own_draws
from castiron._frontends.torch.dropped import refuse_dropped_assignments
from castiron._frontends.torch.functional import make_convertible
from castiron._frontends.torch.limits import with_default_limits
from castiron._frontends.torch.model import TorchModel
from castiron._frontends.torch.program import import_program
from castiron._frontends.torch.ranges import Ranges
from castiron._frontends.torch.signature import read_signature
from castiron._frontends.torch.sources import Source
from castiron._frontends.torch.state import States, refuse_shared_memory, with_writes_trackable
from castiron._reference.torch_private import symbolic_fft_norms
from castiron._support.errors import CompileError


@symbolic_fft_norms()  # decomposing and finding guards trace the operators again
def capture(
    sources: Collection[Source],
    outputs: Sequence[str] | None,
    whole_resizes: bool = False,
    calls_torch: bool = False,
    decisions: Sequence[Decision] = (),
    ranges: Ranges | None = None,
    written: Collection[str] = (),
) -> list[TorchModel]:
    """Every graph has all of the state, whether or not it uses it.

    With `ranges`, the inputs have those shapes, and what the export assumed of them is guarded.
    `written` names tensors that are state even if these programs only read them.
    """
    signatures = [read_signature(source.program, outputs) for source in sources]
    programs = [_convertible(x.program, y.kept) for x, y in zip(sources, signatures, strict=True)]
    states = States(programs, written)
    options, methods = (states, whole_resizes, calls_torch, decisions, ranges), []
    for source, program, signature in zip(sources, programs, signatures, strict=True):
        read = functools.partial(import_program, source, program, signature, *options)
        methods.append(TorchModel(with_default_limits(read), signature, source))
    for source in (source for source in sources if source.is_users_export):
        refuse_dropped_assignments(source.program)
    return methods


def _convertible(program: ExportedProgram, kept: Collection[int]) -> ExportedProgram:
    modules = (m for m in program.graph_module.modules() if isinstance(m, fx.GraphModule))
    register_optional({node.target for module in modules for node in module.graph.nodes})
    repair_loaded_sizes(program)
    program = with_writes_trackable(program)
    try:
        return make_convertible(with_own_draws(program, kept))
    except CompileError:
        refuse_shared_memory(program)
        raise
