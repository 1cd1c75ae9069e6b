"""Passes: pure functions from Graph to Graph that hold for every target."""

from collections.abc import Callable

from castiron._ir.graph import Graph
from castiron._ir.rewrite import drop_dead_code
from castiron._passes.convolve_before_upsampling import convolve_before_upsampling
from castiron._passes.cse import cse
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
from castiron._passes.hoist_epilogues import hoist_epilogues
from castiron._passes.propagate_quantisation import propagate_quantisation
from castiron._passes.push_down_slices import push_down_slices
from castiron._passes.rejoin_slices import rejoin_slices
from castiron._passes.split_batches import split_batches
from castiron._passes.split_channel_multipliers import split_channel_multipliers
from castiron._passes.split_transposed_convs import split_transposed_convs
from castiron._passes.unstack_sums import unstack_sums

Pass = Callable[[Graph], Graph]

BEFORE_QUANTISING: tuple[Pass, ...] = (
    drop_dead_code,
    fold_batch_norm,
    fold_padding,
    flatten_embeddings,
    rejoin_slices,
    unstack_sums,
    split_transposed_convs,
    split_channel_multipliers,
    fuse_attention,
    cse,
    push_down_slices,
    find_causal_masks,
    fuse_gqa,
    convolve_before_upsampling,
    hoist_epilogues,
)
AFTER_QUANTISING: tuple[Pass, ...] = (
    propagate_quantisation,
    fuse_qdq,
    fuse_kv_casts,
    fuse_horizontally,
    split_batches,
    fold_channel_gates,
)
PASSES = BEFORE_QUANTISING + AFTER_QUANTISING
