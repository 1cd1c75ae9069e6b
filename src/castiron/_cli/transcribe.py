"""Turn speech into text with a compiled speech model."""

import argparse
import dataclasses
import json
import sys

from castiron import speech
from castiron._cli.options import add_threads, check_output, setting
from castiron._cli.terminal import harmless
from castiron._support.atomic_file import atomic_file
from castiron.speech._audio import MAX_SECONDS
from castiron.speech._transcript import span

_FORMATS = ("txt", "srt", "vtt", "json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="MODEL.iron")
    add("audio", metavar="AUDIO", help="WAV, FLAC, MP3, M4A and so on, or - for standard input")
    add("--language", metavar="CODE", help="as de or german; default: it is detected")
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--task", choices=("transcribe", "translate"), help="default: transcribe")
    task.add_argument(
        "--translate", action="store_const", const="translate", dest="task", help="into English"
    )
    add("--timestamps", action="store_true", help="give each segment a line, with its times")
    add("--format", choices=_FORMATS, help="default: by the output's suffix, or else txt")
    add("-o", "--output", metavar="FILE", help="default: standard output")
    add("--prompt", metavar="TEXT", help="text that seems to come before, as for names' spelling")
    add(
        "--temperature",
        type=float,
        action="append",
        metavar="T",
        help="default: 0, which is greedy; repeat it to give those to fall back on",
    )
    add(
        "--set",
        action="append",
        default=[],
        type=setting,
        metavar="NAME=VALUE",
        help="any setting of generation_config.json, with its value in JSON; may be repeated",
    )
    add("--seed", type=int, metavar="N", help="to draw the same text again")
    add(
        "--max-seconds",
        type=float,
        default=MAX_SECONDS,
        metavar="S",
        help=f"refuse longer audio (default: {MAX_SECONDS})",
    )
    add_threads(parser)


def execute(options: argparse.Namespace) -> None:
    if options.output:
        check_output(options.output, [options.file, options.audio])
    suffix = (options.output or "").rpartition(".")[2].lower()
    kind = options.format or (suffix if suffix in _FORMATS else "txt")
    heats = options.temperature
    chosen = {name: getattr(options, name) for name in ("language", "task", "prompt", "seed")}
    chosen |= {
        "temperature": heats[0] if heats and not heats[1:] else heats,
        "timestamps": options.timestamps or kind in ("srt", "vtt") or None,
        "max_seconds": options.max_seconds,
    }
    model = speech.load(options.file, options.threads)
    audio = options.audio if options.audio != "-" else sys.stdin.buffer if sys.stdin else b""
    segments = model.stream(audio, **chosen | dict(options.set))
    if options.output:
        text = _written(segments.transcript(), kind, options.timestamps)
        with atomic_file(options.output) as file:
            file.write(text.encode())
    elif kind == "txt" and options.timestamps:
        for segment in segments:
            print(harmless(_line(segment)), end="", flush=True)
    else:
        print(harmless(_written(segments.transcript(), kind, False)), end="")


def _written(transcript: speech.Transcript, kind: str, has_times: bool) -> str:
    if kind == "json":
        record = dataclasses.asdict(transcript)
        for segment in record["segments"]:
            segment["words"] = [word._asdict() for word in segment["words"]]
        return json.dumps(record) + "\n"
    if kind == "txt":
        return "".join(map(_line, transcript.segments)) if has_times else f"{transcript.text}\n"
    return transcript.to_srt() if kind == "srt" else transcript.to_vtt()


def _line(segment: speech.Segment) -> str:
    return f"[{span(segment)}] {' '.join(segment.text.split())}\n"
