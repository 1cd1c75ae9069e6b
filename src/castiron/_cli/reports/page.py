"""A profile as one HTML file that needs nothing else."""

import base64
import hashlib
import json
from importlib import resources
from string import Template

from castiron._cli.reports.report import Report
from castiron._runtime.opened import OpenedMethod


def page(title: str, opened: OpenedMethod, report: Report) -> bytes:
    """The user's text goes in as JSON alone, and the script shows it only as text."""
    step_map, routine = opened.step_map(), opened.routine
    data = {
        **report,
        "title": title,
        "weights_bytes": opened.build.weights.size,
        "arena_bytes": routine.arena_bytes,
        "reads": [step.reads for step in step_map.steps] if step_map else [],
        "buffers": [buffer._asdict() for buffer in step_map.arena] if step_map else [],
    }
    html, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    filled = Template(html).substitute(
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, separators=(",", ":")).replace("<", r"\u003c"),
    )
    return filled.encode()
