"""Runs PyTorch's own operator samples through castiron."""
