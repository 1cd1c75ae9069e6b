"""The CPU back end: targets, kernels, C and the clang that compiles it."""
