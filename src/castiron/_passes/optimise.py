"""The order of the passes, and the function that runs them."""

from collections.abc import Collection, Iterable

from castiron._ir.check import check_graph
from castiron._ir.dynamic import map_nested
from castiron._ir.graph import Graph
from castiron._ir.rewrite import Pass, drop_dead_code
from castiron._passes.convolve_before_upsampling import convolve_before_upsampling
from castiron._passes.cse import cse
from castiron._passes.decompose_ffts import decompose_ffts
from castiron._passes.find_causal_masks import find_causal_masks
from castiron._passes.flatten_embeddings import flatten_embeddings
from castiron._passes.fold_batch_norm import fold_batch_norm
from castiron._passes.fold_channel_gates import fold_channel_gates
from castiron._passes.fold_padding import fold_padding
from castiron._passes.fuse_attention import fuse_attention
from castiron._passes.fuse_gqa import fuse_gqa
from castiron._passes.fuse_horizontally import fuse_horizontally
from castiron._passes.fuse_kv_casts import fuse_kv_casts
from castiron._passes.fuse_qdq import fuse_qdq
from castiron._passes.fuse_spectrograms import fuse_spectrograms
from castiron._passes.hoist_epilogues import hoist_epilogues
from castiron._passes.hoist_over_concats import hoist_over_concats
from castiron._passes.index_experts import index_experts
from castiron._passes.keep_integer_weights import keep_integer_weights
from castiron._passes.propagate_quantisation import propagate_quantisation
from castiron._passes.push_down_slices import push_down_slices
from castiron._passes.rejoin_slices import rejoin_slices
from castiron._passes.split_batches import split_batches
from castiron._passes.split_channel_multipliers import split_channel_multipliers
from castiron._passes.split_transposed_convs import split_transposed_convs
from castiron._passes.unstack_sums import unstack_sums
from castiron._passes.widen_norms import widen_norms
from castiron._reference.interpreter import fold_constants
from castiron._support.dump import Dump
from castiron._support.errors import Error, InternalError

PASSES: tuple[Pass, ...] = (
    drop_dead_code,
    keep_integer_weights,
    hoist_over_concats,
    fold_batch_norm,
    fold_padding,
    flatten_embeddings,
    rejoin_slices,
    unstack_sums,
    split_transposed_convs,
    split_channel_multipliers,
    index_experts,
    fuse_attention,
    cse,
    fuse_spectrograms,
    push_down_slices,
    find_causal_masks,
    fuse_gqa,
    convolve_before_upsampling,
    hoist_epilogues,
    fold_constants,
    propagate_quantisation,
    fuse_qdq,
    fuse_kv_casts,
    decompose_ffts,
    widen_norms,
    fuse_horizontally,
    split_batches,
    fold_channel_gates,
)
_QUANTISE_AT = PASSES.index(propagate_quantisation)
FOR_CPU_CACHES = (split_batches, fold_channel_gates)  # on a GPU they would only add launches

CHECKS_GRAPHS = False  # the tests switch it on


def optimise(graph: Graph, dump: Dump) -> Graph:
    return finish(simplify(graph, dump), dump)


def simplify(graph: Graph, dump: Dump, without: Collection[Pass] = ()) -> Graph:
    """The passes before quantisation."""
    dump.stage("captured", graph)
    graph = map_nested(graph, lambda nested: optimise(nested, Dump()))
    return run_passes(graph, (x for x in PASSES[:_QUANTISE_AT] if x not in without), dump)


def finish(graph: Graph, dump: Dump, without: Collection[Pass] = ()) -> Graph:
    return run_passes(graph, (x for x in PASSES[_QUANTISE_AT:] if x not in without), dump)


def run_passes(graph: Graph, passes: Iterable[Pass], dump: Dump | None = None) -> Graph:
    for transform in passes:
        try:
            before, graph = graph, transform(graph)
            if CHECKS_GRAPHS:
                check_graph(graph, before)
        except (Error, MemoryError, OSError):
            raise
        except Exception as fault:
            raise InternalError(f"The pass {transform.__name__}", repr(fault)) from fault
        if dump:
            dump.stage(transform.__name__, graph)
    return graph
