"""Turns a tensor into an array whose error can be taken."""

import numpy as np
import torch


def comparable(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
