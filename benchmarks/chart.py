"""Draw the speed-ups that `python -m benchmarks --save` or `python -m sweep.race --save` wrote."""

import argparse
import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.engines import ENGINES, OURS
from benchmarks.report import counted_threads

_DEFAULT_OUTPUT = Path(__file__).parent.parent / "docs" / "speed.svg"
# The chart brings its own background, so it reads the same on a light page and on a dark one.
_BACKGROUND, _INK, _LOSS = "#fbfbf9", "#24292f", "#c62828"
_COLOURS = ("#8fb8de", "#1f5fa8", "#6a9f58", "#b07aa1")
_STYLE = {"svg.hashsalt": OURS, "font.size": 9, "text.color": _INK, "text.parse_math": False}
_WIDTH_INCHES, _PANEL_INCHES = 9, 3
_MANY_MODELS = 12


@dataclass(frozen=True)
class Panel:
    setting: str
    peers: list[str]
    speed_ups: dict[str, dict[int, float | None]]
    """By model, and then by thread count. None where castiron, or every peer, failed."""
    means: dict[int, float | None]

    @classmethod
    def read(cls, path: Path) -> "Panel":
        report = json.loads(path.read_bytes())
        speed_ups: dict[str, dict[int, float | None]] = {}
        for row in report["rows"]:
            speed_ups.setdefault(row["model"], {})[row["threads"]] = row["speed_up"]
        engines = dict.fromkeys(x["engine"] for row in report["rows"] for x in row["outcomes"])
        return cls(
            f"{report['precision']}, batch 1, on {report['cpu']}",
            [ENGINES[engine].title for engine in engines if engine != OURS],
            speed_ups,
            {int(threads): mean for threads, mean in report["geometric_means"].items()},
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, metavar="JSON", help="each gets a panel")
    parser.add_argument("-o", "--output", type=Path, default=_DEFAULT_OUTPUT, help=".svg or .png")
    options = parser.parse_args()
    if options.output.suffix not in (".svg", ".png"):
        parser.error("the output must be a .svg or a .png")
    panels = []
    for path in options.reports:
        try:
            panels.append(Panel.read(path))
        except OSError as error:
            sys.exit(f"{path}: {error.strerror}")
        except (ValueError, LookupError, TypeError):
            sys.exit(
                f"{path} is no report of speeds. Write one with `python -m benchmarks --save`."
            )
    if len({(x.setting, *x.means) for x in panels}) > 1:
        sys.exit("The reports must have the same CPU, precision and thread counts.")

    drawn = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        draw(panels).savefig(drawn, format=options.output.suffix[1:], metadata={"Date": None})
    try:
        options.output.write_bytes(drawn.getvalue())
    except OSError as error:
        sys.exit(f"{options.output}: {error.strerror}")


def draw(panels: list[Panel]) -> Figure:
    size = _WIDTH_INCHES, _PANEL_INCHES * len(panels) + 1
    figure = Figure(size, dpi=120, facecolor=_BACKGROUND, layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
    all_axes = figure.subplots(len(panels), squeeze=False)[:, 0]
    ratios = [x or 1 for panel in panels for row in panel.speed_ups.values() for x in row.values()]
    for axes, panel in zip(all_axes, panels, strict=True):
        _draw_panel(axes, panel)

    first = panels[0]
    title = "castiron's speed over the fastest peer that gives the right answer"
    figure.suptitle(title, fontsize=12, fontweight="bold")
    all_axes[-1].set_xlabel(f"{all_axes[-1].get_xlabel()}\n{first.setting}")
    keys = [Patch(color=_colour(i), label=counted_threads(n)) for i, n in enumerate(first.means)]
    keys += [Patch(color=_LOSS, label="slower than the peer")] if min(ratios) < 1 else []
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def _draw_panel(axes: Axes, panel: Panel) -> None:
    models, width = list(panel.speed_ups), 1 / (len(panel.means) + 0.6)
    if is_crowded := len(models) > _MANY_MODELS:
        models.sort(key=lambda model: -min(x or 0 for x in panel.speed_ups[model].values()))
    for place, threads in enumerate(panel.means):
        ratios = [panel.speed_ups[model][threads] for model in models]
        offset = (place - (len(panel.means) - 1) / 2) * width
        bars = axes.bar(
            [column + offset for column in range(len(models))],
            [ratio or 0 for ratio in ratios],
            width,
            color=[_LOSS if ratio and ratio < 1 else _colour(place) for ratio in ratios],
        )
        labels = ["no result" if ratio is None else f"{ratio:.2f}" for ratio in ratios]
        style = {"fontsize": 6.5, "rotation": 90} if is_crowded else {"fontsize": 8}
        backing = {"color": _BACKGROUND, "pad": 0}
        axes.bar_label(bars, labels, padding=3, bbox=backing, **style)
    axes.axhline(1, color=_INK, linewidth=1, linestyle="--")
    slanted = {"rotation": 50, "ha": "right", "rotation_mode": "anchor", "fontsize": 8}
    axes.set_xticks(range(len(models)), models, **(slanted if is_crowded else {}))
    axes.set_xlabel(f"Peers: {', '.join(panel.peers)}", color=_INK)
    axes.set_xlim(-0.6, len(models) - 0.4)
    axes.margins(y=0.17)
    axes.yaxis.set_major_formatter(lambda ratio, _: f"{ratio:g}\N{MULTIPLICATION SIGN}")
    axes.set_facecolor(_BACKGROUND)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(colors=_INK)
    means = ", ".join(f"{_times(mean)} on {counted_threads(n)}" for n, mean in panel.means.items())
    axes.set_title(f"{len(models)} models. Geometric mean: {means}", loc="left", fontsize=10)


def _colour(place: int) -> str:
    return _COLOURS[place % len(_COLOURS)]


def _times(ratio: float | None) -> str:
    return "no result" if ratio is None else f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


if __name__ == "__main__":
    main()
