"""Finds the loops that multiply and add in the aarch64 code that a test builds."""

import collections
import re

from castiron._backends.cpu.toolchain import clang
from castiron._backends.cpu.toolchain.commands import run

_FUNCTION = re.compile(r"^([a-z_]+)_\d+:(.*?)^\.Lfunc_end", re.M | re.S)
_LOOP = re.compile(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)^\s+(?:b\.\w+|cbn?z\s+\w+,)\s+\1$", re.M | re.S)


def watch_product_loops(monkeypatch):
    """A list that gets the kernel and text of each, since every build now goes by assembly."""
    loops = []

    def compile_by_assembly(command, source):
        assembly = run([*command, "-S", "-x", "c", "-", "-o", "-"], source.encode())
        loops.extend(_product_loops(assembly.decode()))
        return run([*command, "-w", "-c", "-x", "assembler", "-", "-o", "-"], assembly)

    monkeypatch.setattr(clang, "compile_object", compile_by_assembly)
    return loops


def spilling(loops):
    return [f"{kernel}:{body}" for kernel, body in loops if re.search("Spill|Reload", body)]


def instructions(body):
    """How many there are of each."""
    return collections.Counter(re.findall(r"^\t([a-z][\w.]*)", body, re.M))


def _product_loops(assembly):
    """Transforms and epilogues do other arithmetic too."""
    return [
        (kernel, body)
        for kernel, text in _FUNCTION.findall(assembly)
        for _, body in _LOOP.findall(text)
        if re.search("mmla|fmlal", body)
        or ("fmla" in body and not re.search(r"\bf(add|sub|mul|div|max|min)", body))
    ]
