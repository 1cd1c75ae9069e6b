"""The user docs: their snippets run, and their links resolve.

A page's snippets run in order in one folder, after the manual's example model. A block in another
language whose first line is a comment such as `// app.c` is saved under that name. To leave a
block out, put `<!-- not run: REASON -->` on the line before it.
"""

import itertools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from language.small_models import save_model, save_tokenizer

from castiron._cli import main

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FOR_CONTRIBUTORS = ("architecture.md", "models.md", "operators.md")  # fragments, and long sweeps

_BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


class Snippet(NamedTuple):
    language: str
    code: str
    page: Path
    line: int


def snippets(page):
    text = page.read_text()
    return [
        Snippet(block[2], block[3], page, text.count("\n", 0, block.start(3)))
        for block in _BLOCK.finditer(text)
        if not block[1] and block[2] not in ("", "text")
    ]


def run(snippet, names):
    if snippet.language == "python":  # padded, so that a traceback shows the page's own line
        exec(compile("\n" * snippet.line + snippet.code, snippet.page, "exec"), names)
    elif snippet.language == "sh":
        run_shell(snippet.code)
    else:
        name = re.match(r"// (\w+\.\w+)\n", snippet.code)
        assert name, f"{snippet.page}:{snippet.line}: nothing would run this block"
        Path(name[1]).write_text(snippet.code)


def run_shell(code):
    """castiron's own commands run in this process, which spares each an import of torch."""
    lines = code.replace("\\\n", "").splitlines()
    for is_ours, group in itertools.groupby(lines, lambda line: line.startswith("castiron ")):
        if is_ours:
            for line in group:
                assert main(shlex.split(line, comments=True)[1:]) == 0, line
        else:
            subprocess.run(["sh", "-eux", "-c", "\n".join(group)], check=True)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in FOR_CONTRIBUTORS and snippets(page)],
    ids=lambda page: page.stem,
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("examples").symlink_to(ROOT / "examples")
    blocks = snippets(page)
    # transformers prefers a folder of the same name to a download.
    for name in set(re.findall(r"hf:([\w./-]+)", "".join(block.code for block in blocks))):
        save_model(name, "llama")
        save_tokenizer(name)

    example = [] if page.name == "README.md" else snippets(ROOT / "docs" / "manual.md")[:1]
    names = {"__name__": "__main__"}
    for snippet in dict.fromkeys([*example, *blocks]):
        run(snippet, names)


def prose(page):
    return _BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not resolves(link, page)] == []
