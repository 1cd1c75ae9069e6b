"""The GPU's kernels. Each header has a module that sets it up for a layer."""
