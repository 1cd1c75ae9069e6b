"""Compile a fixed list of public architectures, and check each against PyTorch."""
