"""Backends that run regions of a model, while castiron's kernels run the rest.

Give them to `castiron.compile` as `delegates=[...]`. This module imports none of their packages.
"""

from castiron.delegates._interface import Delegate
from castiron.delegates._onnxruntime import OnnxRuntime
from castiron.delegates._pytorch import PyTorch
from castiron.delegates._qnn import Qnn
from castiron.delegates._region import Region
from castiron.delegates._tensorrt import TensorRT
from castiron.delegates._xnnpack import Xnnpack

__all__ = ["Delegate", "OnnxRuntime", "PyTorch", "Qnn", "Region", "TensorRT", "Xnnpack"]
