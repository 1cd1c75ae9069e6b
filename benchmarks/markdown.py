"""The pieces of a Markdown report, laid out to read well in a terminal too."""

from collections.abc import Mapping, Sequence


def describe_setting(cpu: str, target: str, versions: Mapping[str, str | None]) -> str:
    installed = ", ".join(f"{name} {number}" for name, number in versions.items() if number)
    return f"{cpu}; castiron's target: {target}. {installed}."


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a table with its first column to the left and the others to the right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(cells: Sequence[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))
