"""Writes the TypeScript types of a model."""

import math
from collections.abc import Sequence
from pathlib import Path
from string import Template

from castiron._format.bundle import Tree
from castiron._interop.web.description import Description, literal


def declarations(description: Description) -> str:
    methods = description["methods"]
    signatures = (
        f"  {literal(x['name'])}: {{\n"
        f"    inputs: {_type(x['parameters'], x['inputs'], is_input=True)};\n"
        f"    result: {_type(x['result'], x['outputs'], is_input=False)};\n"
        "  };"
        for x in methods
    )
    template = Template(Path(__file__).with_name("model.d.ts.in").read_text("utf-8"))
    return template.substitute(
        methods="\n".join(signatures),
        first=literal(methods[0]["name"]),
        loaded="ImageModel" if description["preprocessing"] else "Model",
    )


def _type(tree: Tree, ports: Sequence[Description], is_input: bool) -> str:
    [(kind, content)] = tree.items()
    if kind == "tensor":
        dtype, dims = literal(ports[content]["dtype"]), ports[content]["shape"]
        if is_input:
            return f"Input<{dtype}>"
        sizes = (str(dim["max"]) if dim["min"] == dim["max"] else "number" for dim in dims)
        return f"Tensor<{dtype}, [{', '.join(sizes)}]>"
    if kind == "scalar":
        return "boolean" if ports[content]["dtype"] == "bool" else "number"
    if kind == "fixed":
        has_no_literal = isinstance(content, float) and not math.isfinite(content)
        return "number" if has_no_literal else literal(content)
    if kind == "array":
        return f"[{', '.join(_type(child, ports, is_input) for child in content)}]"
    fields = (
        f"{literal(key)}{'?' * (is_input and _is_fixed(child))}: {_type(child, ports, is_input)}"
        for key, child in content
    )
    return f"{{ {'; '.join(fields)} }}"


def _is_fixed(tree: Tree) -> bool:
    children = [*tree.get("array", ()), *(child for _, child in tree.get("object", ()))]
    return "tensor" not in tree and "scalar" not in tree and all(map(_is_fixed, children))
