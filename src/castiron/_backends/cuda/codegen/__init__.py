"""Code generation: from a Plan to the kernels' C, and the C that launches them."""
