"""Writes the header that an application includes, and the functions that it declares."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from castiron._backends.cpu.codegen import Code
from castiron._backends.cpu.codegen.spelling import block, memory_type
from castiron._format.bundle import Layer, Method, Port, Routine
from castiron._interop.c.text import Names, escaped, quoted, word


@dataclass(frozen=True)
class _Tensor:
    """A port, as parameters of a function."""

    port: Port
    is_input: bool
    data: str
    shape: str | None  # only a dynamic port has one
    count: str  # a macro

    @property
    def parameters(self) -> Iterator[str]:
        is_read_only = self.is_input and not self.port.written
        yield f"{'const ' * is_read_only}{memory_type(self.port.dtype)} *{self.data}"
        if self.shape:
            yield f"{'const ' * self.is_input}int64_t {self.shape}[{len(self.port.shape)}]"


class Interface:
    def __init__(self, name: str, methods: Sequence[Method], code: Code) -> None:
        self._name, self._code = name, code
        own_names = ("memory", "reset", "h", *["seed"] * (code.seed_offset is not None))
        self._names = Names(f"{name}_{own}" for own in own_names)
        self._declarations: list[str] = []
        self._definitions: list[str] = []
        self._message_bytes = 1
        for method, routine in zip(methods, code.routines, strict=True):
            self._add(method, routine)

    def header(self, target: str, command: str) -> str:
        routines = self._code.routines
        return _template("interface.h.in").substitute(
            name=self._name,
            guard=f"{self._name.upper()}_H",
            target=target,
            command=command,
            seed=self._about_the_seed("seed.h.in"),
            state_bytes=max(self._code.state.size, 1),
            arena_bytes=max(1, *(routine.arena_bytes for routine in routines)),
            scratch_bytes=max(1, *(routine.scratch_bytes for routine in routines)),
            message_bytes=self._message_bytes,
            methods="\n\n".join(self._declarations),
        )

    def source(self, state_bytes: int) -> str:
        """Past its first `state_bytes`, the initial state is zero."""
        return _template("interface.c.in").substitute(
            name=self._name,
            seed=self._about_the_seed("seed.c.in"),
            state_bytes=state_bytes,
            methods="\n\n".join(self._definitions),
        )

    def _about_the_seed(self, template: str) -> str:
        if (offset := self._code.seed_offset) is None:
            return ""
        return "\n" + _template(template).substitute(name=self._name, offset=offset)

    def _add(self, method: Method, routine: Routine) -> None:
        function = self._names.new(self._name, word(method.name) or "method")
        tensors = list(self._tensors(method, function))
        parameters = [f"{self._name}_memory *memory", *(p for t in tensors for p in t.parameters)]
        prototype = f"const char *{function}(\n    " + ",\n    ".join(parameters) + ")"
        counts = (
            f"#define {t.count} {math.prod(t.port.upper_shape)}  // {_described(t.port)}"
            for t in tensors
        )
        self._declarations.append("\n".join([*counts, f"{prototype};"]))

        places = ["", *(_place(layer, method) for layer in routine.layers[1:])]
        faults = ["", *routine.faults]
        longest = sum(max(len(escaped(text)) for text in texts) for texts in (places, faults))
        self._message_bytes = max(self._message_bytes, longest + 1)
        body = [
            *_strings("layers", places),
            *_strings("faults", faults),
            f"const castiron_steps steps = {{entry, {routine.first_step}, {len(places)}, "
            "layers, faults};",
            *_permission(routine),
            *_call(tensors, routine),
        ]
        self._definitions.append("\n".join(block(prototype, body)))

    def _tensors(self, method: Method, function: str) -> Iterator[_Tensor]:
        local = Names()
        for role, ports in (("in", method.inputs), ("out", method.outputs)):
            for port in ports:
                data = local.new(role, port.name)
                shape = None if port.is_static else local.new(data, "shape")
                count = self._names.new(function, data, "count").upper()
                yield _Tensor(port, role == "in", data, shape, count)


def _permission(routine: Routine) -> list[str]:
    if not any(layer.kernel.startswith("AMX") for layer in routine.layers):
        return []
    message = "the system forbids AMX; export the model for a target without +amx"
    return block("if (!castiron_may_use_amx())", [f"return {quoted(message)};"])


def _call(tensors: Sequence[_Tensor], routine: Routine) -> list[str]:
    """Checks the inputs' shapes, runs the steps, and reports the outputs' shapes."""
    checks, reports = [], []
    sizes: list[str] = []
    for tensor in tensors:
        port, wrong = tensor.port, []
        for axis, dim in enumerate(port.shape):
            size = f"{tensor.shape}[{axis}]"
            if tensor.shape and tensor.is_input:
                wrong.append(f"{size} < {dim.lower} || {size} > {dim.upper}")
            elif tensor.shape:
                reports.append(f"{size} = sizes[{len(sizes)}];")
            sizes.append(size if wrong else str(dim.upper))
        if wrong:
            message = quoted(f"input '{port.name}' needs shape {port.shape_text}")
            checks += block(f"if ({' || '.join(wrong)})", [f"return {message};"])
    pointers = [f"(void *){tensor.data}" for tensor in tensors]
    return [
        *checks,
        f"void *const ports[] = {{{', '.join(pointers) or 0}}};",
        f"int64_t sizes[] = {{{', '.join([*sizes, *['0'] * routine.size_slots]) or 0}}};",
        "if (run(memory, &steps, ports, sizes)) return memory->message;",
        *reports,
        "return 0;",
    ]


def _place(layer: Layer, method: Method) -> str:
    source = f" ({layer.source})" if layer.source else ""
    return f"{layer.module or method.name}{source}: "


def _described(port: Port) -> str:
    parts = ", complex: each real part, and then its imaginary part" * port.is_complex
    return escaped(f"'{port.name}': {port.dtype}{port.shape_text}{parts}")


def _strings(name: str, texts: Sequence[str]) -> list[str]:
    return [f"static const char *const {name}[] = {{", *(f"    {quoted(t)}," for t in texts), "};"]


def _template(name: str) -> Template:
    return Template(Path(__file__).with_name(name).read_text())
