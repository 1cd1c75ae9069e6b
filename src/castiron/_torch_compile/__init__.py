"""castiron as a backend of `torch.compile`: see docs/torch-compile.md."""
