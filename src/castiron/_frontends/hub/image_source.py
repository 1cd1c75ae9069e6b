"""An image model as its library loads it, and the call that castiron compiles it for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

from castiron._format.bundle import Method
from castiron._frontends.torch.dimensions import named_bounds
from castiron._reference.torch_private import pytree
from castiron._support.errors import CompileError
from castiron.vision._labels import Labels
from castiron.vision._preprocessing import Preprocessing

PHOTOGRAPH = (480, 640)  # the height and width of a usual one

# Of the shortest edge to the longest. Shorter ones would leave a strided layer one row, which an
# export treats apart.
_THINNEST = 1 / 16
_LONGEST_RATIO = 3  # where the processor sets no limit of its own
_LARGEST_BATCH = 4096


@dataclass(frozen=True)
class ImageSource:
    module: nn.Module
    shape: tuple[int, ...]  # of its input, for one usual photograph
    labels: Labels
    preprocessing: Preprocessing | None
    why_not: str = ""  # why there is no preprocessing

    def example(self, shape: Sequence[int] | None = None) -> Tensor:
        """Smooth, like a photograph, and in the range of one."""
        batch, channels, *size = shape or self.shape
        coarse = torch.rand(batch, channels, 12, 12, generator=torch.Generator().manual_seed(0))
        levels: Tensor = nn.functional.interpolate(coarse, size, mode="bilinear")
        if self.preprocessing is None:
            return levels
        mean, std = torch.tensor([self.preprocessing.mean, self.preprocessing.std])[..., None, None]
        return levels.sub(mean).div(std)

    def usual_call(self, batch: Any, kwargs: Mapping[str, Any] | None) -> tuple[Tensor, Any]:
        """An example and its dynamic shapes. `batch` is a size, or its bounds."""
        lowest, highest = named_bounds("batch", batch)
        if not (lowest := max(lowest, 1)) <= highest <= _LARGEST_BATCH:
            raise CompileError(
                f"The batch needs sizes from 1 to {_LARGEST_BATCH}, the least first."
            )
        example = self.example((lowest, *self.shape[1:]))
        dims = {0: Dim("batch", min=lowest, max=highest)} if lowest < highest else {}
        # A processor that keeps a photograph's proportions needs a program for all of them.
        if self.preprocessing and self._keeps_proportions():
            short, long = self.preprocessing.size
            bounds = {"min": int(long * _THINNEST) or short, "max": long or _LONGEST_RATIO * short}
            dims |= {2: Dim("height", **bounds), 3: Dim("width", **bounds)}
        if not dims:
            return example, None
        shapes: Any = ShapesCollection()
        shapes[example] = dims
        return example, shapes.dynamic_shapes(self.module, (example,), kwargs)

    def for_call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], is_dynamic: bool
    ) -> "ImageSource":
        """Without its preprocessing, if that does not give the user's own example inputs."""
        leaves = pytree.tree_leaves((args, dict(kwargs)))
        shapes = [tuple(x.shape[1:]) for x in leaves if isinstance(x, Tensor | np.ndarray)]
        is_same = shapes == [self.shape[1:]] and not self._keeps_proportions()
        if self.preprocessing is None or is_same or (is_dynamic and len(shapes) == 1):
            return self
        why_not = f"the example inputs are not what it gives ({self.preprocessing})"
        return replace(self, preprocessing=None, why_not=why_not)

    def labels_for(self, method: Method) -> dict[str, bytes]:
        """As attachments. A classifier is a model whose scores are [batch, classes]."""
        labels = self.labels
        shapes = {port.name: port.upper_shape[1:] for port in method.outputs}
        if shapes.get(labels.output or "") != (len(labels.names),):
            labels = replace(labels, output=None)
        return labels.attachments() if labels.names else {}

    def _keeps_proportions(self) -> bool:
        found = self.preprocessing
        return found is not None and found.resize == "shortest_edge" and found.crop is None
