"""Checks the CUDA target on a real GPU, and races it against PyTorch."""
