"""The user docs: their snippets run, the names in them exist, and their links resolve.

A page's snippets run in order in one folder, after the manual's example model. What a fenced block
does depends on its language:

- `python` and `sh` run, unless the first line is `# Not run in CI: REASON`. Then they are parsed.
- `c` and `js` are saved for a later command, under the name on the first line, as in `// app.c`.
- `text` is output or a formula.

A small seeded model stands in for each `hf:OWNER/NAME`.
"""

import ast
import contextlib
import functools
import importlib.util
import inspect
import io
import itertools
import os
import pkgutil
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from llm.small_models import save_model, save_tokenizer
from vision.small_models import save_timm

from castiron._cli import main

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

_BLOCK = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)
_SPAN = re.compile(r"`([^`]+)`")


class Snippet(NamedTuple):
    language: str
    code: str
    page: Path
    line: int

    @property
    def runs(self):
        return not re.match(r"# Not run in CI: \w", self.code)

    @property
    def padded(self):
        """So that a traceback shows the page's own line."""
        return "\n" * self.line + self.code


def snippets(page):
    text = page.read_text()
    return [
        Snippet(block[1], block[2], page, text.count("\n", 0, block.start(2)))
        for block in _BLOCK.finditer(text)
        if block[1] != "text"
    ]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def run(snippet, names):
    if not snippet.runs:
        parse(snippet)
    elif snippet.language == "python":
        exec(compile(snippet.padded, snippet.page, "exec"), names)
    elif snippet.language == "sh":
        run_shell(snippet.code)
    else:
        name = re.match(rf"// (\w+\.m?{snippet.language})\n", snippet.code)
        assert name, f"{snippet.page}:{snippet.line}: nothing would run this block"
        Path(name[1]).write_text(snippet.code)


def run_shell(code):
    """castiron's own commands run in this process, which spares each an import of torch."""
    lines = code.replace("\\\n", "").splitlines()
    for is_ours, group in itertools.groupby(lines, lambda line: line.startswith("castiron ")):
        if is_ours:
            for line in group:
                assert main(shlex.split(line, comments=True)[1:]) == 0, line
        else:  # -e alone would go on after a failure on the left of &&
            script = "".join(f"{line}\ntest $? = 0\n" for line in group)
            subprocess.run(["sh", "-euc", script], check=True)


def parse(snippet):
    if snippet.language != "python":
        subprocess.run(["sh", "-nc", snippet.code], check=True)
        return
    for node in ast.walk(ast.parse(snippet.padded, snippet.page)):
        if isinstance(node, ast.Call) and re.fullmatch(r"castiron[.\w]+", ast.unparse(node.func)):
            signature = inspect.signature(pkgutil.resolve_name(ast.unparse(node.func)))
            signature.bind(*node.args, **{x.arg: x.value for x in node.keywords})


@each([page for page in PAGES if snippets(page)])
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("examples").symlink_to(ROOT / "examples")
    blocks = snippets(page)
    # transformers prefers a folder of the same name to a download.
    for name in set(re.findall(r"hf:([\w./-]+)", "".join(block.code for block in blocks))):
        if name.startswith("timm/"):
            save_timm(name)
        else:
            save_model(name, "llama")
            save_tokenizer(name)

    if "manual.md#the-example-model" in page.read_text():
        blocks.insert(0, snippets(ROOT / "docs" / "manual.md")[0])
    names = {"__name__": "__main__"}
    for snippet in blocks:
        run(snippet, names)


@pytest.mark.parametrize(
    ("language", "code", "error"),
    [
        ("python", "1 / 0", ZeroDivisionError),
        ("sh", "false && true\ntrue", subprocess.CalledProcessError),
        ("sh", "castiron inspect absent.iron", AssertionError),
        ("", "castiron --version", AssertionError),
        ("python", "# Not run in CI: slow\ncastiron.load('a', thread=1)", TypeError),
        ("sh", "# Not run in CI: slow\necho 'a", subprocess.CalledProcessError),
    ],
)
def test_a_broken_snippet_fails(language, code, error, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```{language}\n{code}\n```\n")
    (snippet,) = snippets(page)
    with pytest.raises(error):
        run(snippet, {})


@functools.cache
def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return set(re.findall(r"--?\w[\w-]*", text.getvalue()))


def resolves(name):
    with contextlib.suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(name) is not None
    return False


def unknown_names(code):
    """castiron's Python and C names, commands and flags, and the repository's tools."""
    python = re.findall(r"(?<![\w/-])castiron(?:\.\w+)+", code)
    yield from (name for name in python if name != "castiron.h" and not resolves(name))
    header = (ROOT / "src/castiron/_runtime/castiron.h").read_text()
    for name in re.findall(r"(?<![\w/])castiron_\w+", code):
        if not re.search(rf"\b{name}\b", header):
            yield name
    for command, rest in re.findall(r"^castiron (\w+)([^#\n]*)", code, re.MULTILINE):
        used = ["--help", *re.findall(r"[ \[](--?[a-z][\w-]*)", rest)]
        yield from (f"{command} {flag}" for flag in used if flag not in flags(command))
    for module in re.findall(r"python -m ([\w.]+)", code):
        if not importlib.util.find_spec(module):
            yield module
    for path in re.findall(r"(?<![\w/])(?:benchmarks|examples|scripts|sweep|tests)/[\w./-]+", code):
        if not (ROOT / path).exists():
            yield path


@each(PAGES)
def test_names_exist(page):
    code = [*(snippet.code for snippet in snippets(page)), *_SPAN.findall(prose(page))]
    assert list(unknown_names("\n".join(code))) == []


def test_unknown_names_are_found():
    code = "castiron.llm.lode castiron_ran python -m sweep.rice scripts/fizz\ncastiron run --fast"
    expected = ["castiron.llm.lode", "castiron_ran", "run --fast", "sweep.rice", "scripts/fizz"]
    assert list(unknown_names(code)) == expected


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or (anchor and anchor not in anchors(target))


@each(PAGES)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", _SPAN.sub("", prose(page)))
    assert [link for link in links if is_broken(link, page)] == []
