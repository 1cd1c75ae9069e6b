"""Draws random programs as Python text, so that one which fails can be read and cut down."""

import copy
import math
import re

import torch
import torch.nn.functional as F
from checking import Function
from random_layers import dice, weights

from castiron._reference.answers import error

_LARGEST = 40_000  # elements in a tensor
_ROUNDING = 3e-6  # a program that magnifies rounding beyond this could not show a fault
_SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24)


class RandomProgram:
    """`lines` compute v0, v1 and so on. The first few are `args`. Constants are c0, c1..."""

    def __init__(self, seed, steps):
        self.dice = d = dice("program", seed)
        self.steps, self.lines, self.constants = steps, [], {}
        shape = [d.choice([1, 1, 2]), *d.choices(_SIZES, k=d.choice([1, 2, 3, 3, 3, 4]))]
        while math.prod(shape) > _LARGEST // 4:
            shape[shape.index(max(shape))] //= 2
        self.args = tuple(torch.randn(shape) for _ in range(d.randint(1, 2)))
        self.values = {f"v{place}": arg for place, arg in enumerate(self.args)}
        length = d.randint(4, 14)
        while len(self.lines) < length:
            self._try_a_line()
        body = " ".join(self.lines)
        self.outputs = [
            name
            for name in self.values
            if len(re.findall(rf"\b{name}\b", body)) == 1 or d.random() < 0.1
        ] or [*self.values][-1:]

    def __str__(self):
        return self._text(self.lines, self.outputs)

    def model(self):
        return Function(self._function(self.lines, self.outputs, self.constants))

    def constant(self, tensor):
        self.constants[name := f"c{len(self.constants)}"] = tensor
        return name

    def weights(self, *shape):
        return self.constant(weights(*shape))

    def pick(self, fits=lambda _: True):
        """The name of a value, most often a recent one."""
        names = [name for name, value in self.values.items() if fits(value)]
        return names[-1] if self.dice.random() < 0.65 else self.dice.choice(names)

    def _try_a_line(self):
        x, name = self.pick(), f"v{len(self.values)}"
        try:
            line = f"{name} = {self.dice.choice(self.steps)(self, x, self.values[x].shape)}"
            lines, names = [*self.lines, line], [*self.values, name]
            single, double = (
                self._run(lines, names, dtype) for dtype in (torch.float, torch.double)
            )
        except (RuntimeError, IndexError, ValueError):  # the step does not fit this value
            return
        pairs = zip(single, double, strict=True)
        if (
            0 < single[-1].numel() <= _LARGEST
            and single[-1].ndim <= 6
            and all(map(_is_sound, pairs))
        ):
            self.lines, self.values = lines, dict(zip(names, single, strict=True))

    def _run(self, lines, outputs, dtype):
        constants = {name: value.to(dtype) for name, value in self.constants.items()}
        args = (arg.to(dtype) for arg in copy.deepcopy(self.args))
        return self._function(lines, outputs, constants)(*args)

    def _function(self, lines, outputs, constants):
        scope = {"torch": torch, "F": F, **constants}
        exec(self._text(lines, outputs), scope)
        return scope["program"]

    def _text(self, lines, outputs):
        inputs = ", ".join(f"v{place}" for place in range(len(self.args)))
        shapes = ", ".join(str(list(arg.shape)) for arg in self.args)
        head, tail = f"def program({inputs}):  # {shapes}", f"return ({', '.join(outputs)},)"
        return "\n    ".join([head, *lines, tail])


def _is_sound(pair):
    single, double = (tensor.numpy() for tensor in pair)
    return bool(pair[0].isfinite().all()) and error(single, double) < _ROUNDING
