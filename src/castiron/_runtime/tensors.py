"""Between a caller's arrays or tensors and the dense arrays that ports need.

torch is imported only where a tensor is passed or asked for.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from castiron._format.methods import Port
from castiron._support.dtypes import DType
from castiron._support.errors import InputError

_DLPACK_CUDA = 2


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_torch(array: np.ndarray, dtype: DType) -> Any:
    import torch

    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if dtype is DType.bfloat16 else tensor


def to_pairs(value: Any, port: Port) -> Any:
    """A complex input as its port takes it, on the same memory. Any other stays as it is."""
    if not port.is_complex:
        return value
    wanted, dims = f"complex{16 * port.dtype.itemsize}", port.shape[:-1]
    value = np.asarray(value) if isinstance(value, np.generic) else value
    if not (is_torch(value) or isinstance(value, np.ndarray)):
        raise InputError(
            f"input '{port.name}' needs a NumPy array or torch tensor of {wanted}, "
            f"got {type(value).__name__}"
        )
    got = str(value.dtype).removeprefix("torch.") if is_torch(value) else value.dtype.name
    if got != wanted:
        raise InputError(f"input '{port.name}' needs dtype {wanted}, got {got}")
    sizes = zip(dims, value.shape, strict=False)
    if value.ndim != len(dims) or not all(dim.lower <= size <= dim.upper for dim, size in sizes):
        raise wrong_shape(port._replace(shape=dims), value.shape)
    if not is_torch(value):
        return value[..., None].view(value.real.dtype)
    if port.written and value.is_conj():
        raise InputError(f"the model writes to input '{port.name}', so it must not be a conjugate")
    return sys.modules["torch"].view_as_real(value.resolve_conj())


def from_pairs(output: Any, port: Port) -> Any:
    """The way back. An array on a GPU that is not torch's keeps its last axis."""
    if port.is_complex and isinstance(output, np.ndarray):
        return np.ascontiguousarray(output).view(f"c{2 * output.itemsize}")[..., 0]
    if port.is_complex and is_torch(output):
        return sys.modules["torch"].view_as_complex(output)
    return output


class Inputs:
    """Checks values against a method's input ports."""

    def __init__(self, ports: Sequence[Port]) -> None:
        self._ports = ports
        self._dtypes = [port.dtype.numpy for port in ports]
        self._static_shapes = [port.upper_shape if port.is_static else None for port in ports]
        self._written = [index for index, port in enumerate(ports) if port.written]

    def views(self, values: Sequence[object]) -> list[np.ndarray]:
        """Each value as an array on the caller's own memory."""
        views = []
        for value, port, dtype, shape in zip(
            values, self._ports, self._dtypes, self._static_shapes, strict=True
        ):
            view = value if type(value) is np.ndarray else _view(value, port)
            if view.dtype != dtype:
                view = _with_port_dtype(view, port)
            if view.shape != shape and (shape is not None or view.ndim != len(port.shape)):
                raise wrong_shape(port, view.shape)
            views.append(view)
        for index in self._written:
            self._check_writable(views, index)
        return views

    def dense(self, views: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Copies only those whose strides, alignment or byte order the code cannot read."""
        return list(map(_dense, views, self._dtypes))

    def write_back(
        self, values: Sequence[object], views: Sequence[np.ndarray], dense: Sequence[np.ndarray]
    ) -> None:
        for index in self._written:
            if dense[index] is not views[index]:
                views[index][...] = dense[index]
            if is_torch(values[index]):  # so that autograd notices, as after any in-place operator
                sys.modules["torch"].autograd.graph.increment_version(values[index])

    def _check_writable(self, views: Sequence[np.ndarray], index: int) -> None:
        view = views[index]
        needs = f"the model writes to input '{self._ports[index].name}', so it must"
        if not view.flags.writeable:
            raise InputError(f"{needs} be writable; got a read-only array")
        if view.size and (0, True) in zip(view.strides, (n > 1 for n in view.shape), strict=True):
            raise InputError(f"{needs} not be expanded or broadcast; pass a copy")
        for other, port in enumerate(self._ports):
            if other != index and np.shares_memory(view, views[other]):
                raise InputError(f"{needs} not share memory with input '{port.name}'; pass a copy")


def _view(value: Any, port: Port) -> np.ndarray:
    if is_torch(value):
        return _torch_view(value, port)
    if isinstance(value, np.ndarray) or (isinstance(value, np.generic) and not port.written):
        return np.asarray(value)
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA:
        raise InputError(f"input '{port.name}' is on a GPU, and the program runs on the CPU")
    raise InputError(
        f"input '{port.name}' needs a NumPy array or torch tensor of {port.dtype} "
        f"{port.shape_text}, got {type(value).__name__}"
    )


def _torch_view(tensor: Any, port: Port) -> np.ndarray:
    import torch

    if not tensor.is_cpu:
        raise InputError(
            f"input '{port.name}' needs a tensor on the CPU, got one on {tensor.device}"
        )
    if tensor.dtype is not getattr(torch, port.dtype.name):
        raise wrong_dtype(port, str(tensor.dtype).removeprefix("torch."))
    try:
        if port.dtype is DType.bfloat16:
            tensor = tensor.detach().view(torch.uint16)
        # `force` may copy, and a write to the copy would be lost.
        view: np.ndarray = tensor.detach().numpy() if port.written else tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"input '{port.name}' needs a plain, dense tensor: {error}") from None
    return view


def _with_port_dtype(view: np.ndarray, port: Port) -> np.ndarray:
    """Accepts the port's type in the other byte order, and ml_dtypes' bfloat16."""
    if view.dtype.name == port.dtype.numpy.name:
        return view
    if view.dtype.name == port.dtype.name:
        return view.view(port.dtype.numpy)
    raise wrong_dtype(port, view.dtype.name)


def wrong_dtype(port: Port, got: str) -> InputError:
    return InputError(f"input '{port.name}' needs dtype {port.dtype}, got {got}")


def wrong_shape(port: Port, got: Sequence[int]) -> InputError:
    return InputError(f"input '{port.name}' needs shape {port.shape_text}, got {list(got)}")


def _dense(view: np.ndarray, dtype: np.dtype) -> np.ndarray:
    flags = view.flags
    if flags.c_contiguous and flags.aligned and view.dtype == dtype:
        return view
    return np.array(view, dtype, order="C")
