"""How a file's methods are called."""

from collections.abc import Collection
from typing import Any, NamedTuple

from castiron._support.dtypes import DType

# How Python values nest around ports. A node is JSON, a dict with one key:
#   {"tensor": i}     port i, counted among the method's inputs or among its outputs
#   {"scalar": i}     a Python number that travels as the 0-d port i
#   {"fixed": value}  None, or a bool, int, float or str, fixed at compile time
#   {"tuple": [node, ...]}, {"list": [node, ...]}, {"dict": [[key, node], ...]}
#   {"record": [[name, node], ...]}  a named tuple
Tree = dict[str, Any]


class Dim(NamedTuple):
    """One dimension of a port. It is static when its bounds are equal."""

    lower: int
    upper: int
    name: str = ""

    def __str__(self) -> str:
        if self.lower == self.upper:
            return str(self.upper)
        return f"{self.name}{'=' if self.name else ''}{self.lower}..{self.upper}"


class Port(NamedTuple):
    """A tensor that a method takes or returns. A nested one is named by path, as `1.boxes`."""

    name: str
    dtype: DType
    shape: tuple[Dim, ...]
    written: bool = False  # an input that the model changes in place
    is_complex: bool = False  # to the model: the port's last axis holds the two parts

    @property
    def is_static(self) -> bool:
        return all(dim.lower == dim.upper for dim in self.shape)

    @property
    def upper_shape(self) -> tuple[int, ...]:
        return tuple(dim.upper for dim in self.shape)

    @property
    def shape_text(self) -> str:
        """As `[batch=1..8, 3]`."""
        return f"[{', '.join(map(str, self.shape))}]"


class Parameter(NamedTuple):
    """An argument of the model's `forward`."""

    name: str
    tree: Tree
    positional: bool  # may be given by position, in the order of the method's parameters


class Method(NamedTuple):
    """How a method is called. It is the same for every target."""

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    parameters: tuple[Parameter, ...]
    result: Tree
    # The tensors that a call puts into its arguments' dicts and lists, and the strides that an
    # input needs for a write to reach it. Both are JSON, as docs/file-format.md has it.
    assignments: tuple[dict[str, Any], ...] = ()
    reaches: tuple[dict[str, Any], ...] = ()

    def with_complex_ports(self, places: Collection[int]) -> "Method":
        """They count the inputs, and then the outputs."""
        ports = tuple(
            port._replace(is_complex=place in places)
            for place, port in enumerate(self.inputs + self.outputs)
        )
        return self._replace(inputs=ports[: len(self.inputs)], outputs=ports[len(self.inputs) :])

    @property
    def complex_ports(self) -> list[int]:
        return [place for place, port in enumerate(self.inputs + self.outputs) if port.is_complex]
