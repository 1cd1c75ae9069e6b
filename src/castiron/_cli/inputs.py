"""The inputs that a command is given: arrays, or images if the program knows its preprocessing."""

import os
from collections.abc import Sequence

import numpy as np

from castiron._runtime.array_files import is_array_file, read_inputs
from castiron._runtime.program import Program, describe
from castiron._support.errors import InputError
from castiron._support.hub import SPEECH
from castiron.vision import ImageModel
from castiron.vision._images import has_image_suffix
from castiron.vision._preprocessing import Preprocessing

INPUTS_HELP = (
    "a .npy file for each input, in order, or one .npz that holds them by name, or images for a "
    "model that holds its preprocessing"
)


def are_images(paths: Sequence[str], program: Program) -> bool:
    if not paths or any(map(is_array_file, paths)):
        return False
    attachments = describe(program).bundle.attachments
    return Preprocessing.NAME in attachments or all(map(has_image_suffix, paths))


def read_call(paths: Sequence[str], program: Program) -> list[np.ndarray]:
    """The flat inputs of one call. Images make one batch."""
    if are_images(paths, program):
        return [ImageModel(program).preprocess(*paths)]
    described, files = describe(program), filter(os.path.isfile, paths)
    if SPEECH in described.bundle.attachments and not all(map(is_array_file, files)):
        raise InputError(
            "this command takes .npy or .npz files. For audio, use `castiron transcribe`"
        )
    return read_inputs(paths, described.method)
