"""What the JavaScript in `_runtime/web` needs to know of a model, as JSON."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from castiron._backends.cpu.codegen import Code
from castiron._backends.cpu.toolchain.webassembly import MODULE_BYTES
from castiron._format.bundle import Bundle, Method, Packer, Port, Routine, Tree
from castiron._lower.arena import aligned
from castiron._support.errors import CompileError
from castiron.vision._labels import Labels
from castiron.vision._preprocessing import Preprocessing

_RELAXED_DOT = b"\xfd\x92\x02"  # where other bytes spell it, an engine only loses some speed
_STACK_BYTES = 1 << 20
_MOST_BYTES = (1 << 32) - (1 << 17)  # less the last page, and room to align each part

Description = dict[str, Any]


def describe(bundle: Bundle, file_bytes: int) -> Description:
    """`file_bytes` is the size of the weights file."""
    routines, packer = bundle.builds[0].routines, bundle.builds[0].packer
    methods = list(map(_method, bundle.methods, routines))
    seed = bundle.attachments.get("seed-offset")
    preprocessing, labels = Preprocessing.read(bundle.attachments), Labels.read(bundle.attachments)
    return {
        "layout": _layout(bundle, file_bytes),
        "packer": packer and {"firstStep": packer.first_step, "stepCount": packer.step_count},
        "seedOffset": seed and int.from_bytes(seed, "little"),
        "hasRelaxedDots": any(_RELAXED_DOT in build.image for build in bundle.builds),
        "methods": methods,
        "preprocessing": preprocessing and asdict(preprocessing),
        "labels": labels and _labels(labels, methods[0]),
    }


def check_fits(code: Code) -> None:
    """Refuses, before any time goes into the C, most of what `describe` would."""
    arena = max(routine.arena_bytes for routine in code.routines)
    weights = code.weights.size + _packed_bytes(code.packer)
    _check_total(weights + code.state.size + arena, weights)


def literal(value: object) -> str:
    """As JavaScript, in which anyone's text stays text, even inside a page's script."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _layout(bundle: Bundle, file_bytes: int) -> dict[str, int]:
    build = bundle.builds[0]
    ports = [method.inputs + method.outputs for method in bundle.methods]
    dims = (sum(len(port.shape) for port in each) for each in ports)
    size_count = max(n + x.size_slots for n, x in zip(dims, build.routines, strict=True))
    parts = {
        "moduleBytes": MODULE_BYTES,
        "stackBytes": _STACK_BYTES,
        "fileBytes": file_bytes,
        "packedBytes": _packed_bytes(build.packer),
        "stateBytes": bundle.state.size,
        "portBytes": max(_offsets(each)[-1] for each in ports),
        "arenaBytes": max(routine.arena_bytes for routine in build.routines),
        "scratchBytes": aligned(max(routine.scratch_bytes for routine in build.routines)),
    }
    _check_total(sum(parts.values()), build.weights.size + parts["packedBytes"])
    counts = {"portCount": max(map(len, ports)), "sizeCount": size_count}
    return {**parts, **counts, "weightBytes": build.weights.size}


def _packed_bytes(packer: Packer | None) -> int:
    return packer.bytes if packer else 0


def _check_total(total: int, weights: int) -> None:
    if total > _MOST_BYTES:
        raise CompileError(
            f"The model needs {total >> 20} MiB of memory or more, of which {weights >> 20} are "
            "weights, and WebAssembly has 4096. Lower the bounds of its dynamic sizes, or quantise "
            "it."
        )


def _method(method: Method, routine: Routine) -> Description:
    flat = method.inputs + method.outputs
    ports = list(map(_port, flat, _offsets(flat)))
    sources = (f" ({layer.source})" * bool(layer.source) for layer in routine.layers)
    modules = (layer.module or method.name for layer in routine.layers)
    return {
        "name": method.name,
        "inputs": ports[: len(method.inputs)],
        "outputs": ports[len(method.inputs) :],
        "parameters": {"object": [[x.name, _tree(x.tree)] for x in method.parameters]},
        "result": _tree(method.result),
        "assignments": [
            {**each, "keys": [each["parameter"], *map(_key, each["keys"])]}
            for each in method.assignments
        ],
        "firstStep": routine.first_step,
        "layers": list(map(str.__add__, modules, sources)),
        "faults": routine.faults,
    }


def _port(port: Port, offset: int) -> Description:
    shape = [{"min": dim.lower, "max": dim.upper, "name": dim.name} for dim in port.shape]
    facts = {"dtype": str(port.dtype), "shape": shape, "written": port.written, "offset": offset}
    return {"name": port.name, **facts}


def _offsets(ports: Sequence[Port]) -> list[int]:
    """Of each port at its largest, and then of their end."""
    sizes = (aligned(math.prod(port.upper_shape) * port.dtype.itemsize) for port in ports)
    return list(itertools.accumulate(sizes, initial=0))


def _tree(tree: Tree) -> Tree:
    """Tuples and lists become arrays, and dicts and named tuples become objects."""
    [(kind, content)] = tree.items()
    if kind in ("tuple", "list"):
        return {"array": list(map(_tree, content))}
    if kind not in ("dict", "record"):
        return tree
    keys = [_key(key) for key, _ in content]
    if clash := [key for key in keys if keys.count(key) > 1]:
        raise CompileError(
            f"Two keys of one dict would both be {clash[0]!r} in JavaScript, whose keys are "
            "strings. Rename one."
        )
    return {"object": [[_key(key), _tree(child)] for key, child in content]}


def _key(key: object) -> str:
    return key if isinstance(key, str) else json.dumps(key, separators=(",", ":"))


def _labels(labels: Labels, method: Description) -> Description:
    """`path` leads through the result to a classifier's scores."""
    leaves = _leaves(method["result"], [])
    paths = (path for port, path in leaves if method["outputs"][port]["name"] == labels.output)
    return {"names": labels.names, "activation": labels.activation, "path": next(paths, None)}


def _leaves(tree: Tree, path: list[object]) -> Iterator[tuple[int, list[object]]]:
    if "tensor" in tree:
        yield tree["tensor"], path
    for key, child in (*enumerate(tree.get("array", ())), *tree.get("object", ())):
        yield from _leaves(child, [*path, key])
