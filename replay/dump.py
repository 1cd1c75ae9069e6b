"""Writes each model's C, machine code and weights to a folder.

It runs against any commit, so it uses only what the manual and the file format promise.
"""

import logging
import os
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import torch

import castiron
from replay.models import MODELS

_SECTIONS = (b"CODE", b"WGTS", b"STAT")


def dump(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        options = MODELS[name](Path(scratch)) | {"verify": False}
        shutil.rmtree(partial := folder.with_name(f".{folder.name}"), ignore_errors=True)
        partial.mkdir(parents=True)
        if "to" in options:
            castiron.export(**options, path=partial / f"model.{options['to']}")
        else:
            os.environ["CASTIRON_DUMP"] = str(stages := Path(scratch, "stages"))
            try:
                castiron.compile(**options).save(file := Path(scratch, "model.iron"))
            finally:
                del os.environ["CASTIRON_DUMP"]
            for source in stages.glob("*/*.c"):
                source.rename(partial / f"{source.parent.name}-{source.name}")
            _write_sections(file.read_bytes(), partial)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def _write_sections(file: bytes, folder: Path) -> None:
    (count,) = struct.unpack_from("<I", file, 12)
    directory = struct.iter_unpack("<4sIQQQ", file[40 : 40 + 32 * count])
    kept = (entry for entry in directory if entry[0] in _SECTIONS)
    for number, (tag, _, offset, size, _) in enumerate(kept):
        (folder / f"{tag.decode()}-{number}.bin").write_bytes(file[offset : offset + size])


if __name__ == "__main__":
    root, only, *again = sys.argv[1:]
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # folded constants round by the number of threads
    wanted = [x for x in MODELS if only in x and (again or not Path(root, x).exists())]
    for name in wanted:
        print(name, flush=True)  # so that a failure shows which model it was
        dump(name, Path(root, name))
