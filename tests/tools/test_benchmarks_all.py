"""The command that runs every benchmark, and the files that benchmarks share."""

import importlib.util
from dataclasses import replace

import pytest

from benchmarks import files
from benchmarks.all import COMMANDS, measure
from benchmarks.engines import MNN, ONNX
from harness import cache


def test_each_part_is_a_command():
    assert all(importlib.util.find_spec(command.split()[0]) for command in COMMANDS.values())


def test_a_second_run_does_only_what_failed(tmp_path, capsys):
    commands = {"first": "json.tool {}/first.json", "second": "json.tool {}/second.json"}
    (tmp_path / "second.json").write_text("222")
    assert measure(commands, tmp_path) == ["first"]
    assert "first.json" in (tmp_path / "first.log").read_text()

    (tmp_path / "first.json").write_text("111")
    (tmp_path / "second.json").write_text("333")
    capsys.readouterr()
    assert measure(commands, tmp_path) == []
    assert [line for line in capsys.readouterr().out.split() if line.isdigit()] == ["111", "222"]


def test_results_of_two_sources_are_not_mixed(tmp_path, monkeypatch):
    commands = {"part": "platform"}
    measure(commands, tmp_path)
    monkeypatch.setattr(cache, "source_digest", lambda: "changed")
    with pytest.raises(SystemExit, match="another castiron"):
        measure(commands, tmp_path)


def test_a_format_that_starts_from_onnx_shares_its_export(tmp_path, monkeypatch):
    exports = []

    def export(model, file_format, folder):
        exports.append(model)
        (folder / file_format.file).write_text("graph")

    def convert(source, folder):
        (folder / MNN.file).write_text(source.read_text().upper())

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(files.convert, "write_peer", export)
    monkeypatch.setattr(files, "in_child", lambda function, *args: function(*args))
    files.peer_file("net", ONNX)
    assert files.peer_file("net", replace(MNN, convert=convert)).read_text() == "GRAPH"
    assert exports == ["net"]
