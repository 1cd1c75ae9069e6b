"""`castiron.compile`. It imports torch only when it is called."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from castiron._runtime.program import Program
from castiron._support.distribution import require_compiler

if TYPE_CHECKING:
    import onnx
    import torch

    from castiron.delegates import Delegate

    Source = (
        torch.nn.Module | torch.export.ExportedProgram | onnx.ModelProto | str | os.PathLike[str]
    )


def compile(
    source: "Source | Mapping[str, Source]",
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    outputs: Sequence[str] | None = None,
    target: str | Sequence[str] = "native",
    precision: str = "float32",
    quantize: str | None = None,
    calibration: Any = None,
    keep_float: Sequence[str] = (),
    delegates: "Sequence[Delegate | str]" = (),
    strict_math: bool = False,
    verify: bool = True,
    strip: bool = False,
    context: int | None = None,
    cache: str | None = None,
) -> Program:
    """Compiles a model to native code, and checks that it gives PyTorch's answers.

    `source` is a module in eval mode or a TorchScript file, with example `args` and `kwargs`; an
    ExportedProgram or the path of a `.pt2` file; or a dict of those last, which become methods
    that share weights and state. It is left as it was. `dynamic_shapes` is torch.export's, and
    each dimension in it needs a `max`. `outputs` keeps only the named results; nested ones are
    named by path, as `0` or `1.boxes`. `target` names a kind of CPU, or `cuda`, or several.
    `strict_math` keeps denormals, and uses no Winograd, which rounds a few times more coarsely.
    `strip` leaves module names and source lines out of the file.

    `quantize` is `int8`, `int8-dynamic`, `w8`, `w4` or `16a4w`, and `precision` is `float32`,
    `bfloat16` or `float16`. `calibration`, for `int8` and `16a4w`, is an iterable of input tuples,
    a DataLoader or Dataset, or the path of a `.npz` or of a folder of images. The modules whose
    paths are in `keep_float` stay in float32.

    `delegates`, from `castiron.delegates`, each take the regions that they accept, in turn.

    An Ultralytics `YOLO`, or the path of its checkpoint, needs no example, and is for
    `castiron.ultralytics`. Its `dynamic_shapes` may give `batch`, `height` and `width` by name,
    each a size or its two bounds.

    `source` may be an ONNX file or a ModelProto, which needs no example and is checked against ONNX
    Runtime. `dynamic_shapes` then bounds its open dimensions by name, as in `{"batch": (1, 8)}`.

    `source` may also be `hf:OWNER/NAME` or its folder: an image model, for `castiron.vision`, whose
    `dynamic_shapes` may give `batch` by name; or a language model, for `castiron.llm`, whose cache
    holds `context` tokens, in the type that `cache` names: `float16` or `float32`. An embedding
    model or a cross-encoder of sentence-transformers is for `castiron.llm` too. It cuts a text to
    `context` tokens, and its `int8` needs no calibration. Nor does that of an encoder-decoder for
    text, which is a language model otherwise, or of a speech model, for `castiron.speech`.
    """
    options = dict(locals())
    require_compiler()
    from castiron._driver.job import Request
    from castiron._driver.pipeline import compile_program

    return compile_program(Request(**options))
