"""PyTorch's private APIs stay in one file, which is then all that a new release can break."""

import ast
import re
from pathlib import Path

import castiron
from castiron._reference import torch_private

# Operators are named by their schemas, and `torch._check` is documented.
PRIVATE = re.compile(r"torch(?!\.ops\.|\._check$)(\.\w+)*\._[a-zA-Z]")
ATTRIBUTES = {"_schema", "_opname", "_overloadname", "_expr", "_version", "_buffers"}


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                names = [alias.name for alias in node.names]
            case ast.ImportFrom():
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Attribute():
                names = [ast.unparse(node)]
                if node.attr in ATTRIBUTES and names[0] != f"self.{node.attr}":
                    yield names[0]
            case ast.Constant(value=str(text)) if " " not in text:
                names = [text]
            case _:
                names = []
        yield from filter(PRIVATE.match, names)


def test_only_one_file_uses_private_apis():
    files = Path(castiron.__file__).parent.rglob("*.py")
    uses = {str(file): set(private_uses(file.read_bytes())) for file in files}
    assert "torch._ops.OpOverload" in uses.pop(torch_private.__file__)
    assert {file: names for file, names in uses.items() if names} == {}
