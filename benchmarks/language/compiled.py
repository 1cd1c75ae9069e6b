"""castiron's file of a language model, which several benchmarks share."""

import sys
from pathlib import Path

from harness import cache, machine
from harness.cli import progress
from harness.process import run

CONTEXT = 1024


def iron_file(folder: Path, scheme: str) -> Path:
    """`scheme` may be `float32`. The file is kept until castiron or the model changes."""
    name = f"{scheme}.iron"

    def write(scratch: Path) -> None:
        progress(f"{scheme}: compiling")
        flags = ["--quantize", scheme] * (scheme != "float32") + ["--context", str(CONTEXT)]
        run(sys.executable, "-m", "castiron", "compile", folder, *flags, "-o", scratch / name)

    model = sorted((str(x.resolve()), x.stat().st_mtime_ns) for x in folder.iterdir())
    key = cache.digest(model, scheme, CONTEXT, cache.source_digest(), machine.cpu_name())
    return cache.fill(cache.root("benchmarks") / "language" / key, write) / name
