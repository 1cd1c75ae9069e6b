"""What an export does with users' names, with files that are in its way, and with bad options."""

import ctypes
import errno
import re
import subprocess

import pytest
import torch
from checking import Function

import castiron
from castiron._cli import main
from castiron._driver import export_c as c
from castiron._interop.c.folder import write_folder

FILES = [("a.h", ["one"]), ("src/a.c", ["two"])]


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def export(path, **options):
    castiron.export(Function(torch.neg), (torch.ones(3),), to="c", path=path, **options)


def test_names_stay_text(tmp_path):
    nasty = '"*/\n#error ??/ \u202e\\'

    def lookup(x, places):
        return {nasty: x[places], "int": x + 1, "INT": x + 2}

    program = torch.export.export(Function(lookup), (torch.ones(3), torch.tensor([1])))
    folder = tmp_path / "3 é-d"
    castiron.export({nasty: program, "reset": program}, to="c", path=folder)
    assert (folder / "model_3_d.h").read_text().isascii()
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-Wno-psabi", "-shared", "-fPIC"]
    subprocess.run(["gcc", *flags, *folder.glob("src/*.c"), "-o", tmp_path / "lib.so"], check=True)

    library, memory = ctypes.CDLL(tmp_path / "lib.so"), torch.zeros(1 << 12)
    for function, method in [
        (library.model_3_d_error, nasty),
        (library.model_3_d_reset_2, "reset"),
    ]:
        function.restype = ctypes.c_char_p
        tensors = (memory, torch.ones(3), torch.tensor([3]), *torch.zeros(3, 3))
        message = function(*(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors))
        assert re.fullmatch(rf"{re.escape(method)} \(\w+\.py:\d+\): .*range.*", message.decode())


def test_the_command_exports_and_explains(tmp_path, capsys):
    model = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(Function(torch.neg), (torch.ones(3),)), model)
    command = ["export", str(model), "--to", "c", "--target", "aarch64", "--name", "net", "-o"]
    assert main([*command, str(tmp_path / "out")]) == 0
    assert "for aarch64" in (tmp_path / "out" / "net.h").read_text()
    assert main([*command, str(model)]) == 1
    assert capsys.readouterr().err.endswith(f"castiron: {model}: Not a directory\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "my model"}, "cannot start C identifiers"),
        ({"target": ["aarch64", "wasm32"]}, "one target"),
        ({"target": "wasm64"}, "no target 'wasm64'.*wasm32"),
    ],
)
def test_bad_options_write_nothing(options, message, tmp_path):
    with pytest.raises(castiron.CompileError, match=message):
        export(tmp_path / "out", **options)
    assert contents(tmp_path) == {}


def test_weights_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(c, "MOST_WEIGHT_BYTES", 100)
    with pytest.raises(castiron.CompileError, match="C source can hold"):
        castiron.export(torch.nn.Linear(9, 9).eval(), (torch.ones(9),), to="c", path=tmp_path / "a")
    assert contents(tmp_path) == {}


def test_a_wrong_answer_writes_nothing(tmp_path):
    model = Function(lambda x: x + torch.compiler.is_exporting())
    with pytest.raises(castiron.VerifyError):
        castiron.export(model, (torch.ones(3),), to="c", path=tmp_path / "out")
    assert contents(tmp_path) == {}


def test_compile_points_to_export_for_webassembly():
    with pytest.raises(castiron.CompileError, match="--to c --target wasm32"):
        castiron.compile(Function(torch.neg), (torch.ones(3),), target="wasm32")


def test_an_earlier_export_is_replaced_whole(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "link").symlink_to("out")
    write_folder(tmp_path / "out", FILES)
    (tmp_path / "out" / "src" / ".DS_Store").write_text("where Finder put the icons")
    write_folder(tmp_path / "link", [("b.h", ["three"])])
    assert contents(tmp_path).keys() == {"link", "out", "out/b.h", "out/.castiron-export"}


@pytest.mark.parametrize("name", ["notes.txt", "src/a.c", "src/mine.c"])
def test_the_users_files_are_never_lost(name, tmp_path):
    write_folder(tmp_path / "out", FILES)
    (tmp_path / "out" / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(castiron.InputError, match=f"out/{name} is not as an export left it"):
        export(tmp_path / "out")
    assert contents(tmp_path) == before


def test_the_current_folder_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(castiron.InputError, match="current folder"):
        export(".")


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")])
def test_a_failure_half_way_changes_nothing(failure, tmp_path):
    def files():
        yield "a.h", ["changed"]
        raise failure

    write_folder(tmp_path / "out", FILES)
    before = contents(tmp_path)
    with pytest.raises(type(failure)):
        write_folder(tmp_path / "out", files())
    assert contents(tmp_path) == before
