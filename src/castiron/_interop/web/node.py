"""Runs a WebAssembly build in node, through the export's own JavaScript, so that it can be
checked like any other program."""

import contextlib
import json
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from castiron._backends.cpu.toolchain.commands import scratch_folder
from castiron._format.bundle import Bundle
from castiron._interop.c.folder import write_file
from castiron._interop.web.files import MODULES, files
from castiron._runtime.program import Program
from castiron._support.errors import RunError, VerifyError

OLDEST = 18


def find_node() -> str | None:
    if node := shutil.which("node"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            version = subprocess.check_output([node, "--version"], text=True, timeout=60)
            if (found := re.match(r"v(\d+)", version)) and int(found[1]) >= OLDEST:
                return node
    return None


class Node:
    """A process that has loaded one build."""

    def __init__(self, process: subprocess.Popen[str], folder: Path, bundle: Bundle) -> None:
        self._process, self._folder, self._methods = process, folder, bundle.methods
        self.can_run: bool = self._answer()["canRun"]

    def run(self, index: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        method = self._methods[index]
        for place, array in enumerate(inputs):
            array.tofile(self._folder / f"{place}.port")
        shapes = self._ask(method=index, shapes=[array.shape for array in inputs])["shapes"]
        arrays = [
            np.fromfile(self._folder / f"{place}.port", port.dtype.numpy).reshape(shapes[place])
            for place, port in enumerate(method.inputs + method.outputs)
        ]
        for port, given, left in zip(method.inputs, inputs, arrays, strict=False):
            if port.written:
                given[...] = left.view(given.dtype)
        return arrays[len(inputs) :]

    def reset(self) -> None:
        self._ask(reset=True)

    def _ask(self, **request: object) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):  # `_answer` says why
            print(json.dumps(request), file=self._process.stdin, flush=True)
        if "error" in (answer := self._answer()):
            raise RunError(answer["error"])
        return answer

    def _answer(self) -> dict[str, Any]:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith("{"):
                return dict(json.loads(line))
        raise VerifyError(
            f"node ended with status {self._process.wait()} while it ran the WebAssembly. To "
            "export without it, take it off the PATH.\n"
            + (self._folder / "errors.txt").read_text("utf-8", "replace")[-2000:]
        )


class InNode(Program):
    """Takes its methods from `twin`, and has `node` run them."""

    def __init__(self, twin: Program, node: Node, index: int = 0) -> None:
        super().__init__(twin._loaded, 1, index)
        self._node = node

    def method(self, name: str) -> Program:
        return InNode(self, self._node, super().method(name)._index)

    def reset(self) -> None:
        self._node.reset()

    def _run(self, values: Sequence[object]) -> list[Any]:
        views = self._inputs.views(values)
        dense = self._inputs.dense(views)
        outputs = self._node.run(self._index, dense)
        self._inputs.write_back(values, views, dense)
        return outputs


@contextlib.contextmanager
def started_node(node: str, bundle: Bundle) -> Iterator[Node]:
    """It runs the bundle's first build."""
    command = [node, str(Path(__file__).with_name("node.mjs")), MODULES[bundle.builds[0].target]]
    with scratch_folder() as folder, open(Path(folder, "errors.txt"), "wb") as errors:
        for name, pieces in files(bundle, Path(folder)):
            write_file(Path(folder, name), pieces)
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            command, cwd=folder, stdin=pipe, stdout=pipe, stderr=errors, encoding="utf-8"
        )
        try:
            yield Node(process, Path(folder), bundle)
        finally:
            process.kill()
            process.communicate()
