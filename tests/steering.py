"""Makes the scheduler choose what its cost models would not choose for a small layer."""

import sys
from dataclasses import replace

from castiron._backends.cpu.kernels import winograd
from castiron._backends.cpu.kernels.tiles import Tile


def force_scheme(monkeypatch, scheme):
    """None means direct convolution."""
    monkeypatch.setattr(winograd, "choose", lambda *_: scheme)


def pair_small_slices(monkeypatch):
    for limit in ("CHANNELS", "SLICES", "PATCHES"):
        monkeypatch.setattr(winograd, f"_FEWEST_PAIRED_{limit}", 1)


def force_tile(monkeypatch, rows, vectors, target):
    _replace_everywhere(
        monkeypatch, "choose_tile", lambda *_, **__: Tile(rows, vectors, target.lanes)
    )


def cramped(monkeypatch, targets):
    """With tiny tasks and caches, a small layer is cut into blocks as a large one is."""
    _replace_everywhere(monkeypatch, "TASK_CYCLES", 200)
    return [replace(target, l2_bytes=1 << 12) for target in targets]


def _replace_everywhere(monkeypatch, name, value):
    modules = [
        module
        for path, module in sys.modules.items()
        if path.startswith("castiron._backends.cpu") and hasattr(module, name)
    ]
    assert modules, f"the scheduler has no {name}"
    for module in modules:
        monkeypatch.setattr(module, name, value)
