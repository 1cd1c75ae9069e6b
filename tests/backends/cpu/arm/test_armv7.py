"""The export to C for 32-bit Arm, under qemu. `scripts/test-arm` runs every kernel."""

import re
import subprocess

import numpy as np
import pytest
import torch
from checking import Function, assert_same, eager
from quantise.graphs import Handmade
from quantise.test_kernels import add_convolution, assert_exact, extremes
from stages import runnable
from torch import nn

import castiron
from backends.cpu.arm import armv7
from castiron._backends.cpu.targets import ARMV7
from castiron._driver import export_c

APP = """#include <stdio.h>
#include "net/net.h"
static net_memory memory;
static float x[NET_FORWARD_IN_INPUT_COUNT], y[NET_FORWARD_OUT_OUTPUT_COUNT];
int main(void) {
  int64_t shape[2] = {fread(x, 4, NET_FORWARD_IN_INPUT_COUNT, stdin) / 21, 21}, found[2];
  return net_forward(&memory, x, shape, y, found) || !fwrite(y, 4, found[0] * found[1], stdout);
}
"""


def instructions(app):
    listed = subprocess.check_output(["arm-linux-gnueabihf-objdump", "-d", app], text=True)
    return "".join(re.findall(r"<castiron_net_\w+>:\n.*?\n\n", listed, re.S))


def test_the_headers_command_makes_gcc_use_neon(tmp_path):
    model = nn.Sequential(nn.Linear(21, 8), nn.SiLU(), nn.LayerNorm(8)).eval()
    sizes = [{0: torch.export.Dim("rows", min=1, max=30)}]
    example, path = (torch.randn(9, 21),), tmp_path / "net"
    castiron.export(model, example, dynamic_shapes=sizes, to="c", path=path, target="armv7")
    flags = re.search(r"//   cc (.*) app\.c", (path / "net.h").read_text())[1].split()
    (tmp_path / "app.c").write_text(APP)
    command = ["arm-linux-gnueabihf-gcc", *flags, *armv7.FLAGS, "app.c", *path.glob("src/*.c")]
    subprocess.run([*command, "-lm", "-o", "app"], cwd=tmp_path, check=True)

    code = instructions(tmp_path / "app")
    assert re.search(r"vmla\.f32\tq\d+, q\d+, d\d+\[1\]", code)
    assert re.search(r"vsub\.f32\tq", code) and "vrecps.f32" in code
    for rows in (1, 7, 30):
        x = torch.randn(rows, 21) * torch.logspace(-2, 2, rows)[:, None]
        command = ["qemu-arm", "-cpu", "cortex-a8", tmp_path / "app"]
        got = bytearray(subprocess.check_output(command, input=x.numpy().tobytes()))
        assert_same(torch.from_numpy(np.frombuffer(got, "f4").reshape(rows, 8)), eager(model, x))


def test_int8_sums_are_exact_under_clang(monkeypatch):
    built, g = armv7.emulate(monkeypatch, "clang"), Handmade()
    add_convolution(
        g,
        "every bit",
        (10, 7, 1, 1, 1),
        lambda shape: extremes(shape, 0, 255, torch.uint8),
        lambda shape: extremes(shape, -128, 127, torch.int8),
        zero_point=77,
    )
    assert_exact(g, g.run(g.bundle(runnable(ARMV7)), [1]))
    assert "vmull.s8" in instructions(built[0].app)


def test_a_file_cannot_hold_it():
    with pytest.raises(castiron.CompileError, match="--to c --target armv7"):
        castiron.compile(Function(torch.neg), (torch.ones(3),), target="armv7")


def test_more_memory_than_it_can_address_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(export_c, "_MOST_BYTES_IN_32_BITS", 1 << 20)
    model, example = Function(lambda x: x.sort().values[::2]), (torch.ones(1 << 18),)
    with pytest.raises(castiron.CompileError, match=r"needs \d+ MiB .* armv7 can address 1\."):
        castiron.export(model, example, to="c", path=tmp_path, target="armv7", verify=False)
