"""Passes: pure functions from Graph to Graph that hold for every target."""

from collections.abc import Callable

from castiron._ir.graph import Graph
from castiron._ir.rewrite import drop_dead_code
from castiron._passes.attend_to_halves import attend_to_halves
from castiron._passes.broadcast_repeated_heads import broadcast_repeated_heads
from castiron._passes.convolve_before_upsampling import convolve_before_upsampling
from castiron._passes.find_causal_masks import find_causal_masks
from castiron._passes.flatten_lookups import flatten_lookups
from castiron._passes.fold_batch_norm import fold_batch_norm
from castiron._passes.fold_padding import fold_padding
from castiron._passes.fuse_attention import fuse_attention
from castiron._passes.gate_weights import gate_weights
from castiron._passes.hoist_epilogues import hoist_epilogues
from castiron._passes.keep_narrow import keep_narrow
from castiron._passes.merge_siblings import merge_siblings
from castiron._passes.multiply_integers import multiply_integers
from castiron._passes.rejoin_slices import rejoin_slices
from castiron._passes.share_repeats import share_repeats
from castiron._passes.skip_unread_rows import skip_unread_rows
from castiron._passes.split_batches import split_batches
from castiron._passes.split_channel_multipliers import split_channel_multipliers
from castiron._passes.split_transposed_convs import split_transposed_convs
from castiron._passes.unstack_sums import unstack_sums

Pass = Callable[[Graph], Graph]

BEFORE_QUANTISING: tuple[Pass, ...] = (
    drop_dead_code,
    fold_batch_norm,
    fold_padding,
    flatten_lookups,
    rejoin_slices,
    unstack_sums,
    split_transposed_convs,
    split_channel_multipliers,
    fuse_attention,
    share_repeats,
    skip_unread_rows,
    find_causal_masks,
    broadcast_repeated_heads,
    convolve_before_upsampling,
    hoist_epilogues,
)
AFTER_QUANTISING: tuple[Pass, ...] = (
    keep_narrow,
    multiply_integers,
    attend_to_halves,
    merge_siblings,
    split_batches,
    gate_weights,
)
PASSES = BEFORE_QUANTISING + AFTER_QUANTISING
