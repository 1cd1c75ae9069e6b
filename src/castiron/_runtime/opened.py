"""One method of a file, in one target's code, for those who look inside."""

from dataclasses import dataclass

from castiron._format.bundle import Build, Bundle, Method, Routine
from castiron._format.step_map import StepMap, read_step_map
from castiron._runtime.program import Program, describe


@dataclass(frozen=True)
class OpenedMethod:
    bundle: Bundle
    build: Build
    method: Method
    program: Program | None = None  # the one that runs it, if it was opened from one

    @property
    def routine(self) -> Routine:
        return self.build.routines[self.index]

    def step_map(self) -> StepMap | None:
        return read_step_map(self.bundle.attachments, self.build.target, self.index)

    @property
    def index(self) -> int:
        return [method.name for method in self.bundle.methods].index(self.method.name)


def open_method(program: Program) -> OpenedMethod:
    """What a call of `program` runs."""
    description = describe(program)
    bundle = description.bundle
    build = next(build for build in bundle.builds if build.target == description.target)
    return OpenedMethod(bundle, build, description.method, program)
