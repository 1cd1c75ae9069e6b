"""A call that is given tensors on a GPU, which it uses where they lie."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from castiron._format.methods import Port, Tree
from castiron._runtime import dlpack
from castiron._runtime.instance import Instance, MethodCall, trimmed
from castiron._runtime.tensors import Inputs, is_torch, wrong_dtype, wrong_shape
from castiron._support.errors import InputError


class _Operand(NamedTuple):
    """What the code gets for a port: dense memory."""

    address: int
    size: int  # in bytes
    shape: tuple[int, ...]
    is_on_gpu: bool
    value: Any  # which keeps it alive


_Runner = Callable[[MethodCall, Sequence[_Operand]], list[Any]]


class _Place(NamedTuple):
    """Where the caller's own elements are, on the GPU."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class GpuMethod:
    """A GPU often waits for the host, so all that calls have in common is worked out once."""

    def __init__(self, instance: Instance, index: int) -> None:
        self._instance, self._index = instance, index
        self._method = method = instance.methods[index]
        self._static_shapes = [x.upper_shape if x.is_static else None for x in method.inputs]
        self._written = [at for at, port in enumerate(method.inputs) if port.written]
        self._scalars = set(_scalar_ports(method.result))

    def run(self, values: Sequence[Any]) -> list[Any] | None:
        """None if no value is on a GPU.

        With torch tensors the work goes on torch's current stream, and may outlast the call.
        """
        ports = self._method.inputs
        tensors = {at: x for at, x in enumerate(values) if is_torch(x) and x.is_cuda}
        others = {at: x for at, x in enumerate(values) if not is_torch(x) and dlpack.is_on_gpu(x)}
        if not tensors and not others:
            return None
        like, stream = next(iter(tensors.values()), None), self._instance.gpu_stream
        if like is not None:
            stream = sys.modules["torch"].cuda.current_stream(like.device).cuda_stream
        operands = {at: _torch_input(x, ports[at]) for at, x in tensors.items()}
        for at, value in others.items():
            operands[at] = _borrowed_input(value, ports[at], stream)
        self._check(operands, tensors)

        # Nothing tells another library when the stream is done with its memory.
        runner = functools.partial(self._run_call, like=like, stream=stream, wait=bool(others))
        run = self._run if len(operands) == len(ports) else self._run_mixed
        outputs = run(values, operands, runner)
        for at in self._written:
            if at in tensors:
                _write_back(tensors[at], operands[at].value)
        return outputs

    def _check(self, operands: Mapping[int, _Operand], tensors: Mapping[int, Any]) -> None:
        ports = self._method.inputs
        for at, operand in operands.items():
            shape, static = operand.shape, self._static_shapes[at]
            if shape != static and (static is not None or len(shape) != len(ports[at].shape)):
                raise wrong_shape(ports[at], shape)
        if self._written:
            places = {at: _place(x, tensors.get(at), ports[at]) for at, x in operands.items()}
            for at in places.keys() & self._written:
                _check_writable(at, places, ports)

    def _run(
        self, values: Sequence[Any], operands: Mapping[int, _Operand], runner: _Runner
    ) -> list[Any]:
        inputs = [operands[at] for at in range(len(values))]
        return self._instance.run(self._index, inputs, runner=runner)

    def _run_mixed(
        self, values: Sequence[Any], operands: Mapping[int, _Operand], runner: _Runner
    ) -> list[Any]:
        """The values that are not among `operands` are the host's."""
        on_host = [at for at in range(len(values)) if at not in operands]
        host = Inputs([self._method.inputs[at] for at in on_host])
        given = [values[at] for at in on_host]
        views = host.views(given)
        dense = host.dense(views)
        staged = dict(zip(on_host, map(_host_operand, dense), strict=True))
        outputs = self._run(values, {**operands, **staged}, runner)
        host.write_back(given, views, dense)
        return outputs

    def _run_call(
        self, call: MethodCall, inputs: Sequence[_Operand], like: Any, stream: int, wait: bool
    ) -> list[Any]:
        outputs = [self._output(at, shape, like) for at, shape in enumerate(call.bind(inputs))]
        buffers = [(x.address, x.size, x.is_on_gpu) for x in (*inputs, *outputs)]
        return list(map(_trimmed, outputs, call.run_on_stream(buffers, stream, wait)))

    def _output(self, at: int, shape: tuple[int, ...], like: Any) -> _Operand:
        dtype = self._method.outputs[at].dtype
        if at in self._scalars:
            return _host_operand(np.empty(shape, dtype.numpy))
        if like is None:
            array = dlpack.GpuArray(self._instance, dtype, shape)
            return _Operand(array.address, math.prod(shape) * dtype.itemsize, shape, True, array)
        tensor = like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
        return _Operand(tensor.data_ptr(), tensor.nbytes, shape, True, tensor)


def _host_operand(array: np.ndarray) -> _Operand:
    return _Operand(array.ctypes.data, array.nbytes, array.shape, False, array)


def _torch_input(tensor: Any, port: Port) -> _Operand:
    torch = sys.modules["torch"]
    if tensor.dtype is not getattr(torch, port.dtype.name):
        raise wrong_dtype(port, str(tensor.dtype).removeprefix("torch."))
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InputError(f"input '{port.name}' needs a plain, dense tensor, got {tensor.layout}")
    is_dense = tensor.is_contiguous() and not tensor.is_neg()
    dense = tensor if is_dense else tensor.detach().resolve_neg().contiguous()
    return _Operand(dense.data_ptr(), dense.nbytes, tuple(dense.shape), True, dense)


def _borrowed_input(value: Any, port: Port, stream: int) -> _Operand:
    try:
        loan = dlpack.borrow(value, stream)
    except BufferError as error:
        raise InputError(f"input '{port.name}' cannot be taken by DLPack: {error}") from None
    if loan.dtype != port.dtype.name:
        raise wrong_dtype(port, loan.dtype)
    axes = zip(loan.shape, loan.strides, dlpack.dense_strides(loan.shape), strict=True)
    if 0 not in loan.shape and any(size > 1 and ours != dense for size, ours, dense in axes):
        raise InputError(f"input '{port.name}' is on a GPU, so it must be contiguous; pass a copy")
    if port.written and not loan.is_writable:
        raise _unwritable(port, "be writable; got a read-only array")
    size = math.prod(loan.shape) * port.dtype.itemsize
    return _Operand(loan.address, size, loan.shape, True, loan)


def _place(operand: _Operand, tensor: Any, port: Port) -> _Place:
    """Only a torch tensor's operand can be a copy."""
    address = operand.address if tensor is None else tensor.data_ptr()
    strides = dlpack.dense_strides(operand.shape) if tensor is None else tensor.stride()
    return _Place(address, port.dtype.itemsize, operand.shape, strides)


def _check_writable(at: int, places: Mapping[int, _Place], ports: Sequence[Port]) -> None:
    place = places[at]
    if 0 in place.shape:
        return
    if any(not step and size > 1 for step, size in zip(place.strides, place.shape, strict=True)):
        raise _unwritable(ports[at], "not be expanded or broadcast; pass a copy")
    for other, its_place in places.items():
        if other != at and _overlap(place, its_place):
            must = f"not share memory with input '{ports[other].name}'; pass a copy"
            raise _unwritable(ports[at], must)


def _unwritable(port: Port, must: str) -> InputError:
    return InputError(f"the model writes to input '{port.name}', so it must {must}")


def _overlap(a: _Place, b: _Place) -> bool:
    return 0 not in b.shape and np.shares_memory(dlpack.layout(*a, None), dlpack.layout(*b, None))


def _write_back(tensor: Any, dense: Any) -> None:
    if dense is not tensor:
        tensor.detach().copy_(dense)
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def _trimmed(output: _Operand, shape: tuple[int, ...]) -> Any:
    if shape == output.shape:
        return output.value
    if not output.is_on_gpu:
        return trimmed(output.value, shape)
    if is_torch(output.value):
        return output.value.view(-1)[: math.prod(shape)].view(shape).clone()
    return output.value._first(shape)


def _scalar_ports(tree: Tree) -> Iterator[int]:
    """Results that become Python numbers, and so are wanted on the host."""
    [(kind, content)] = tree.items()
    if kind == "scalar":
        yield content
    elif kind not in ("tensor", "fixed"):
        for child in content:
            yield from _scalar_ports(child[1] if kind in ("dict", "record") else child)
