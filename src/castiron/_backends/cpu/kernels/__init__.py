"""Chooses and sets up the hand-written kernels: algorithm, tile, blocking and packing."""
