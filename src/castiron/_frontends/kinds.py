"""Tells what kind of model a source is. A file goes by its contents, and none of it is run."""

import enum
import os
import pickletools
import re
import stat
import sys
import zipfile
import zlib
from pathlib import Path, PurePath

from castiron._format.records import MAGIC
from castiron._support.errors import CompileError
from castiron._support.hub import is_hub_source


class Kind(enum.Enum):
    EXPORTED_PROGRAM = enum.auto()
    TORCHSCRIPT = enum.auto()
    ULTRALYTICS = enum.auto()
    ONNX = enum.auto()
    HUB = enum.auto()
    OBJECT = enum.auto()  # any other, which the PyTorch front end takes or refuses


_HEAD_BYTES = 1 << 16  # a pickle names its first classes well within these

_EXPORT = "torch.export.save(torch.export.export(model.eval(), (x,)), 'model.pt2')"
_WITH_CODE = (
    "Build the model in Python, load them into it, and call castiron.compile(model.eval(), (x,))."
)
_ORIGINAL = "Compile the model that it was made from, in PyTorch or as ONNX."
_FROM_TENSORFLOW = "Convert it to ONNX, as with tf2onnx, and compile that."
_AGAIN = "Copy or download it again."
_TAKEN = "castiron takes .pt2, TorchScript and ONNX files, Ultralytics checkpoints, and hf:NAME."

STATE_DICT = ("a state dict or checkpoint, which has weights but no model code", _WITH_CODE)

# By how a file starts: what it is, and the way forward.
_BY_HEAD = {
    rb"\Z": ("empty", _AGAIN),
    re.escape(MAGIC): ("already compiled", "Use it with castiron.load or `castiron run`."),
    rb"GGUF": (
        "a GGUF file, which has weights but no model code",
        "Compile the model that it was made from, as hf:OWNER/NAME or its folder, with "
        "--quantize w4 or w8 for a small file.",
    ),
    rb".{4}TFL3": ("a TFLite model", _FROM_TENSORFLOW),
    rb".{4}ET\d\d": ("an ExecuTorch program", _ORIGINAL),
    rb".{4}ORTM": ("in ONNX Runtime's own format", "Compile the .onnx file that it came from."),
    rb"\x89HDF": ("an HDF5 file, as Keras saves", _FROM_TENSORFLOW),
    rb"ftrt": ("a TensorRT engine", _ORIGINAL),
    rb"7767517\s": ("an ncnn model", _ORIGINAL),
    rb"(<\?xml[^>]*>)?\s*<net\s": ("an OpenVINO model", _ORIGINAL),
    rb"\x93NUMPY": ("a NumPy array, not a model", _TAKEN),
    rb"version https://git-lfs": ("a Git LFS pointer, not the model", "Run: git lfs pull"),
    rb"\s*<(?i:!doctype html|html)": (
        "a web page, not the model",
        "Download the file from the page's own download link.",
    ),
    rb"\x1f\x8b|.{257}ustar": ("an archive", "Unpack it, and compile the model inside."),
}
# These have no mark of their own, and some start just as ONNX does.
_BY_SUFFIX = {
    ".mlmodel": ("a Core ML model", _ORIGINAL),
    ".pb": ("a TensorFlow model", _FROM_TENSORFLOW),
    ".pdmodel": ("a PaddlePaddle model", "Convert it with paddle2onnx, and compile that."),
    ".py": ("Python source", "Build the model there, and call castiron.compile(model, (x,))."),
}

_SAFETENSORS = re.compile(rb'.{4}\0{4}\{\s*"', re.DOTALL)  # the header's length, then its JSON
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_ONNX = re.compile(rb"\x08[\x01-\x7f]")  # a protocol buffer whose first field is `ir_version`

# An object of one of these classes means that its module is imported.
_BY_CLASS = {
    ("onnx", "ModelProto"): Kind.ONNX,
    ("ultralytics.engine.model", "Model"): Kind.ULTRALYTICS,
}


def kind_of(source: object) -> Kind:
    if isinstance(source, str | os.PathLike):
        return Kind.HUB if is_hub_source(source) else kind_of_file(source)
    for (module, name), kind in _BY_CLASS.items():
        if isinstance(source, getattr(sys.modules.get(module), name, ())):
            return kind
    return Kind.OBJECT


def kind_of_file(path: str | os.PathLike[str]) -> Kind:
    """Refuses any other file, with what it is and the way forward."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise CompileError(f"Cannot read {path}: it is not a regular file.")
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
        found = _of_archive(path) if head.startswith(b"PK\3\4") else _of_head(Path(path), head)
    except OSError as error:
        raise CompileError(f"Cannot read {path}: {error.strerror or error}.") from None
    if isinstance(found, Kind):
        return found
    raise CompileError("{} is {}. {}".format(path, *found))


def _of_head(path: Path, head: bytes) -> Kind | tuple[str, str]:
    if _SAFETENSORS.match(head):
        what = "a safetensors file, which has weights but no model code"
        if (path.parent / "config.json").is_file():
            return what, f"Compile its folder, {path.absolute().parent}, which has config.json."
        return what, f"For a model of the Hub, compile hf:OWNER/NAME. Or: {_WITH_CODE}"
    for pattern, found in _BY_HEAD.items():
        if re.match(pattern, head, re.DOTALL):
            return found
    if _PICKLE.match(head):
        return "a pickle, or a checkpoint from before PyTorch 1.6", (
            f"Load the model in Python, and give it to castiron.compile, or save it with {_EXPORT}."
        )
    if path.suffix in _BY_SUFFIX:
        return _BY_SUFFIX[path.suffix]
    return Kind.ONNX if _ONNX.match(head) else ("not a model that castiron knows", _TAKEN)


def _of_archive(path: str | os.PathLike[str]) -> Kind | tuple[str, str]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PurePath(x.filename).name: x for x in reversed(archive.infolist())}
            if "constants.pkl" in members:
                return Kind.TORCHSCRIPT
            if "data.pkl" in members:
                del members["data.pkl"].CRC  # it may be left out, and loading will check it
                with archive.open(members["data.pkl"]) as pickled:
                    return _of_checkpoint(pickled.read(_HEAD_BYTES))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        return "truncated or damaged", _AGAIN
    if members.keys() & {"archive_format", "version"}:
        return Kind.EXPORTED_PROGRAM
    if "model.weights.h5" in members:
        return "a Keras model", "Write it with model.export(path, format='onnx'), and compile that."
    if all(name.endswith(".npy") for name in members):
        return "a file of NumPy arrays, which has no model code", _TAKEN
    return "a zip archive", "Unpack it, and compile the model inside."


def _of_checkpoint(pickled: bytes) -> Kind | tuple[str, str]:
    texts = set()
    try:
        for _, argument, _ in pickletools.genops(pickled):
            texts.add(str(argument))
    except ValueError:  # only its start was read
        pass
    if any(text.startswith("ultralytics.nn.") for text in texts):
        return Kind.ULTRALYTICS
    if "_modules" in texts:
        return "a pickled module, whose loading can run any code", (
            "If you trust it, load it with torch.load(path, weights_only=False), and call "
            "castiron.compile(model.eval(), (x,))."
        )
    return STATE_DICT
