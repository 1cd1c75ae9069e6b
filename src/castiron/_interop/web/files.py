"""The files of an export for the web."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from string import Template

import numpy as np
import xxhash

from castiron._backends.cpu.targets import WASM32, WASM32_RELAXED
from castiron._format.bundle import Blob, Bundle
from castiron._interop.c.folder import Pieces
from castiron._interop.web.declarations import declarations
from castiron._interop.web.description import describe, literal

MODULES = {WASM32.name: "model.wasm", WASM32_RELAXED.name: "model.relaxed.wasm"}

_RUNTIME = Path(__file__).parents[2] / "_runtime" / "web"
_FOR_IMAGES = ("images.js", "preprocessing.js")


def files(bundle: Bundle, folder: Path) -> Iterator[tuple[str, Pieces]]:
    """Each file's path in the folder, and its contents. The builds share one plan."""
    state = b"".join(_pieces(bundle.state)).rstrip(b"\0")
    weights = [*_pieces(bundle.builds[0].weights), memoryview(state)]
    checksum = xxhash.xxh64()
    for piece in weights:
        checksum.update(piece)
    description = describe(bundle, sum(piece.nbytes for piece in weights))
    identity = xxhash.xxh64_hexdigest(b"".join(build.image for build in bundle.builds))
    description |= {"id": identity, "checksum": f"0x{checksum.hexdigest()}"}

    takes_images = bool(description["preprocessing"])
    module = Template(Path(__file__).with_name("model.js.in").read_text("utf-8")).substitute(
        producer=bundle.producer,
        kind="ImageModel" if takes_images else "Model",
        kind_file="images.js" if takes_images else "load.js",
        description=literal(description),
    )
    yield "model.js", [module]
    yield "model.d.ts", [declarations(description)]
    yield "package.json", [json.dumps(_package(folder), indent=2), "\n"]
    yield "weights.bin", weights
    for build in bundle.builds:
        yield MODULES[build.target], map(memoryview, (build.image, _custom_section(identity)))
    for source in sorted(_RUNTIME.glob("*.js")):
        if takes_images or source.name not in _FOR_IMAGES:
            yield f"runtime/{source.name}", [source.read_text("utf-8")]


def _package(folder: Path) -> dict[str, object]:
    """npm needs a name and a version. The prefix keeps the name apart from node's own, as `net`."""
    name = "-".join(["castiron", *re.findall("[a-z0-9]+", folder.name.lower())])
    entries = {"type": "module", "main": "model.js", "types": "model.d.ts"}
    return {"name": name, "version": "0.0.0", "private": True, **entries}


def _pieces(blob: Blob) -> Iterator[memoryview]:
    end = 0
    for offset, piece in blob.pieces:
        yield memoryview(bytes(offset - end))
        yield piece.reshape(-1).view(np.uint8).data
        end = offset + piece.nbytes
    yield memoryview(bytes(blob.size - end))


def _custom_section(identity: str) -> bytes:
    """By which model.js tells its own modules from those of another export."""
    name = b"castiron"
    contents = bytes([len(name)]) + name + identity.encode()
    return bytes([0, len(contents)]) + contents
