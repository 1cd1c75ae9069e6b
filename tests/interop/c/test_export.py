"""Two exported models in one application, built by each compiler and compared with PyTorch."""

import copy
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import assert_same, eager
from torch import nn

import castiron
from castiron._backends.cpu.toolchain.commands import ZIG

HERE = Path(__file__).parent
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
LAYER = "table */ ??/ %s é"
MOST_IDS, WIDTH = 7, 6


class Picture(nn.Module):
    """Every kernel that has an epilogue."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 18, 3, padding=1)
        self.winograd = nn.Conv2d(18, 18, 3, padding=1)
        self.depthwise = nn.Conv2d(18, 18, 3, 2, 1, groups=18)
        self.linear = nn.Linear(18, 5)

    def forward(self, image):
        x = self.depthwise(F.silu(self.winograd(self.stem(image).relu()))).flatten(2).mT
        return self.linear(F.scaled_dot_product_attention(x, x, x)).atan()


class Step(nn.Module):
    """State, a branch, a dynamic size, one that depends on data, and a layer that can fail."""

    def __init__(self, total):
        super().__init__()
        self.register_buffer("total", total)
        self.add_module(LAYER, nn.Embedding(10, WIDTH))

    def forward(self, ids):
        rows = self.get_submodule(LAYER)(ids)
        self.total.add_(rows.sum(0))
        rows = torch.cond(ids.sum() > 10, lambda x: x.sort().values, lambda x: -x, (rows,))
        return rows, rows[rows > 0]


class Read(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.register_buffer("total", total)

    def forward(self):
        return self.total * 2


class Application:
    def __init__(self, folder, target):
        torch.manual_seed(0)
        self.folder, self.picture = folder, Picture().eval()
        self.image, self.ids = torch.randn(1, 3, 16, 16), torch.tensor([3, 1, 4, 9, 5, 10, 0])
        self.step = Step(torch.tensor([1.0, 2, 3, 4, 0, 0])).eval()
        count = torch.export.Dim("count", min=2, max=MOST_IDS)
        methods = {
            "step": torch.export.export(self.step, (self.ids[:3],), dynamic_shapes=[{0: count}]),
            "read": torch.export.export(Read(self.step.total).eval(), ()),
        }
        castiron.export(self.picture, (self.image,), to="c", path=folder / "picture", target=target)
        castiron.export(methods, to="c", path=folder / "words", target=target)
        self.sources = [f"-I{folder}", HERE / "app.c", *sorted(folder.glob("*/src/*.c"))]

    def build(self, *command):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0 and not done.stderr, done.stderr[:4000]

    def check(self, *command):
        fields = [
            *(("ids", "i8", MOST_IDS), ("found_shape", "i8"), ("rows_shape", "i8", 2)),
            *(("image", "f4", self.image.shape), ("features", "f4", (1, 64, 5))),
            *(("rows", "f4", (MOST_IDS, WIDTH)), ("found", "f4", MOST_IDS * WIDTH)),
            *(("totals", "f4", (4, WIDTH)), ("messages", "S512", 3)),
        ]
        io = np.zeros((), np.dtype(fields, align=True))
        io["ids"], io["image"] = self.ids.numpy(), self.image.numpy()
        answer = subprocess.check_output(command, cwd=self.folder, input=io.tobytes())
        (io,) = np.frombuffer(bytearray(answer), io.dtype)

        unexpected, too_long, out_of_range = (text.decode() for text in io["messages"])
        assert unexpected == ""
        assert too_long == "input 'ids' needs shape [2..7]"
        assert re.fullmatch(rf"{re.escape(LAYER)} \(test_export.py:\d+\): .*range.*", out_of_range)
        assert_same(torch.tensor(io["features"]), eager(self.picture, self.image))

        step, first = copy.deepcopy(self.step), self.step.total
        eager(step, self.ids[:2])
        rows, found = eager(step, self.ids[:5])
        assert io["rows_shape"].tolist() == [5, WIDTH]
        assert_same(torch.tensor(io["rows"][:5]), rows)
        assert_same(torch.tensor(io["found"][: io["found_shape"]]), found)
        assert_same(torch.tensor(io["totals"]), 2 * torch.stack([first, step.total, first, first]))


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return Application(tmp_path_factory.mktemp("native"), "native")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_headers_command_builds_it(native, compiler):
    header = (native.folder / "picture" / "picture.h").read_text()
    flags = re.search(r"//   cc (.*) app\.c FOLDER/src/\*\.c -lm", header)[1].split()
    native.build(compiler, *flags, *WARNINGS, *native.sources, "-lm", "-o", compiler)
    native.check(f"./{compiler}")
    needs = subprocess.check_output(["nm", "-u", native.folder / compiler], text=True)
    assert "atan" in needs
    assert not re.search("alloc|mmap|pthread", needs)


def test_a_debug_build_is_clean_under_sanitizers(native):
    # Without the target's flags or inlining, GCC has a note on how it passes wide vectors.
    flags = ["-std=c11", "-Wno-psabi", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    native.build("gcc", *flags, *WARNINGS, *native.sources, "-lm", "-o", "debug")
    native.check("./debug")


def test_cpp_reads_the_headers(native):
    native.build("g++", "-fsyntax-only", "-pedantic", *WARNINGS, "-xc++", *native.sources[:2])


def test_fast_math_is_refused(native):
    command = ["gcc", "-ffast-math", "-fsyntax-only", native.folder / "words/src/words_entry.c"]
    assert "-ffast-math" in subprocess.run(command, capture_output=True, text=True).stderr


def test_webassembly(tmp_path):
    app = Application(tmp_path, "wasm32")
    compiler = [ZIG, "clang", f"-isystem{ZIG.parent}/lib/include", "--target=wasm32", "-msimd128"]
    app.build(*compiler, "-O2", *WARNINGS, "-c", *app.sources)
    options = ["--no-entry", "--export=data", "--export=run", "--import-undefined"]
    app.build(ZIG, "wasm-ld", *options, *tmp_path.glob("*.o"), "-o", "app.wasm")
    app.check("node", HERE / "app.mjs", "app.wasm")
