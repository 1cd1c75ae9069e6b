"""Speak a text with a Piper voice, compiled from its ONNX file. It needs the program espeak-ng."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import castiron

MOST_PHONEMES = 1024  # in one sentence, with the blanks between them
MOST_FRAMES = 4096  # of 256 samples: 47 s


def download(voice: str, suffix: str) -> str:
    locale, name, quality = voice.split("-")
    folder = f"{locale.partition('_')[0]}/{locale}/{name}/{quality}"
    return hf_hub_download("rhasspy/piper-voices", f"{folder}/{voice}{suffix}")


def sentences(text: str, language: str) -> Iterator[str]:
    """As phonemes. espeak-ng drops punctuation, which the voice needs for its pauses."""
    sentence = ""
    for clause, mark in re.findall(r"(.+?)(?:([.,;:!?])(?:\s+|$)|$)", " ".join(text.split())):
        command = ["espeak-ng", "-q", "--ipa", "-v", language, "--stdin"]
        spoken = subprocess.run(command, input=clause.encode(), capture_output=True, check=True)
        sentence += f"{' '.join(spoken.stdout.decode().split())}{mark} "
        if mark in ".!?":
            yield sentence.strip()
            sentence = ""
    if sentence:
        yield sentence.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--voice", default="en_US-ljspeech-medium", help="one with one speaker")
    parser.add_argument("-o", "--output", default="speech.wav")
    options = parser.parse_args()
    if not shutil.which("espeak-ng"):
        sys.exit(
            "Install espeak-ng, which turns text into phonemes, as with: apt install espeak-ng"
        )
    config = json.loads(Path(download(options.voice, ".onnx.json")).read_text(encoding="utf-8"))

    if not (path := Path(f"{options.voice}.iron")).exists():
        print(f"Compiling {path}, once.")
        # The number of frames comes from data. It is named after the node that first needs it.
        sizes = {"batch_size": 1, "phonemes": (1, MOST_PHONEMES), "Range": (1, MOST_FRAMES)}
        castiron.compile(download(options.voice, ".onnx"), dynamic_shapes=sizes).save(path)
    voice = castiron.load(path)

    numbers, settings = config["phoneme_id_map"], config["inference"]
    scales = np.float32([settings[name] for name in ("noise_scale", "length_scale", "noise_w")])
    pieces, start = [], time.perf_counter()
    for sentence in sentences(options.text, config["espeak"]["voice"]):
        known = [phoneme for phoneme in f"^{sentence}" if phoneme in numbers]
        ids = [n for phoneme in known for n in numbers[phoneme] + numbers["_"]] + numbers["$"]
        if len(ids) > MOST_PHONEMES:
            sys.exit(
                f"A sentence can have {MOST_PHONEMES // 2} phonemes. Split it with a full stop."
            )
        pieces.append(voice(np.int64([ids]), np.int64([len(ids)]), scales).ravel())
    if not pieces:
        sys.exit("There is no text to speak.")

    samples, rate = np.concatenate(pieces), config["audio"]["sample_rate"]
    with wave.open(options.output, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    seconds = time.perf_counter() - start
    print(f"{options.output}: {len(samples) / rate:.1f} s of speech, made in {seconds:.2f} s")


if __name__ == "__main__":
    main()
