"""Passes: pure functions from Graph to Graph that hold for every target."""

from collections.abc import Callable

from castiron._graph.graph import Graph
from castiron._passes.fold_batch_norm import fold_batch_norm
from castiron._passes.fold_padding import fold_padding
from castiron._passes.rejoin_slices import rejoin_slices
from castiron._passes.rewrite import drop_dead_code
from castiron._passes.split_transposed_convs import split_transposed_convs
from castiron._passes.unstack_sums import unstack_sums

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    drop_dead_code,
    fold_batch_norm,
    fold_padding,
    rejoin_slices,
    unstack_sums,
    split_transposed_convs,
)
