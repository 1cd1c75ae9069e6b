"""The back end for NVIDIA GPUs: PTX kernels, and CPU code that launches them."""
