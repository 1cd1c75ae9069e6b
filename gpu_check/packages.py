"""The packages that travel with the programs: castiron itself, and those that define the models.

The GPU's machine must have PyTorch, torchvision, NumPy, xxhash and transformers, and the compiled
packages that ultralytics imports.
"""

import zipfile
from collections.abc import Iterable
from importlib import metadata, util
from pathlib import Path

from packaging.requirements import Requirement

FILE = "packages.zip"

# The pure-Python distributions that each library of models needs.
_DISTRIBUTIONS = {
    "effdet": ("effdet", "timm", "omegaconf", "antlr4-python3-runtime"),
    "monai": ("monai",),
    "timm": ("timm",),
    "ultralytics": ("ultralytics", "ultralytics-thop"),
}
# effdet imports these for its data sets alone, and the real ones are compiled.
_STUBS = {
    "pycocotools/__init__.py": "",
    "pycocotools/coco.py": "COCO = None\n",
    "pycocotools/cocoeval.py": "COCOeval = None\n",
}


def pack(folder: Path, imported: Iterable[str]) -> None:
    """`imported` names the modules that building the models has imported."""
    libraries = _DISTRIBUTIONS.keys() & set(imported)
    castiron = Path(util.find_spec("castiron").origin).parent
    files = {path.relative_to(castiron.parent): path for path in castiron.rglob("*")}
    for name in {name for library in libraries for name in _DISTRIBUTIONS[library]}:
        files |= {Path(path): path.locate() for path in metadata.files(name)}
    with zipfile.ZipFile(folder / FILE, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, path in sorted(files.items()):
            if path.is_file() and not {"..", "__pycache__"} & set(name.parts):
                archive.write(path, name)
        for name, text in _STUBS.items() if "effdet" in libraries else ():
            archive.writestr(name, text)


def unpack(folder: Path, site: Path) -> None:
    with zipfile.ZipFile(folder / FILE) as archive:
        archive.extractall(site)


def installed_bytes(*names: str) -> int:
    """Of these distributions and all that they require, by their own records."""
    seen, sizes, pending = set(), {}, list(map(Requirement, names))
    while pending:
        if (wanted := pending.pop()) in seen:
            continue
        seen.add(wanted)
        for found in metadata.distributions(name=wanted.name):
            sizes.setdefault(found.name, sum(file.size or 0 for file in found.files or ()))
            for each in map(Requirement, found.requires or ()):
                extras = ({"extra": extra} for extra in ("", *wanted.extras))
                if not each.marker or any(map(each.marker.evaluate, extras)):
                    pending.append(each)
    return sum(sizes.values())
