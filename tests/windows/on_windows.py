"""Windows Python runs each `check_` here in an empty folder, and prints how each ended, as JSON.

Its arguments are the folder of files that Linux made, and the runner.
"""

import contextlib
import importlib
import json
import os
import pickle
import pkgutil
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from unittest import TestCase, mock

import numpy as np

import castiron
from castiron._runtime import gpu, machine, registry
from castiron._support import child_process, shell, spill

raises = TestCase().assertRaisesRegex


def castiron_says(*arguments):
    done = subprocess.run([sys.executable, "-m", "castiron", *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


@contextlib.contextmanager
def held_by_another_process(opening):
    """Yields a function that has that process evaluate an expression."""
    script = f"import sys; {opening}; print(flush=True); print(eval(input()))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        holder.stdout.readline()
        yield lambda expression: holder.communicate(f"{expression}\n")[0].strip()


def check_the_bits_are_those_of_linux(files):
    assert (machine.SYSTEM, machine.ARCHITECTURE) == ("windows", "x86_64")
    x, linux = np.load(files / "entrée.npy"), np.load(files / "linux.npz")
    for threads, mmap in ((1, False), (2, True), (5, False), (None, True)):
        program = castiron.load(files / "modèle.iron", threads, mmap=mmap)
        for each in (program, program.clone(), pickle.loads(pickle.dumps(program))):
            each.reset()
            assert each(x).tobytes() == linux["first"].tobytes()
            assert each(x).tobytes() == linux["second"].tobytes()


def check_a_delegate_is_called_back(files):
    class Activations:
        packages = ()

        @staticmethod
        def load(payload, threads):
            return lambda inputs: [np.tanh(np.maximum(inputs[0], 0))]

    registry.KINDS["activations"] = Activations
    got = castiron.load(files / "delegated.iron")(np.arange(32, dtype="f4").reshape(2, 16)[:, :8])
    np.testing.assert_allclose(got, np.load(files / "delegated.npy"), rtol=1e-6)


def check_refusals_give_the_remedy(files):
    with raises(castiron.LoadError, "runs only on Linux.*compile the model again with --target"):
        castiron.load(files / "version-1.iron")
    with raises(castiron.LoadError, "没有é.iron: cannot read the file: File not found"):
        castiron.load("没有é.iron")
    assert "needs NVIDIA's driver, and there is none" in gpu.why_unusable()


def check_ctrl_c_stops_a_call(files):
    endless = castiron.load(files / "sample.iron").method("collatz")
    with raises(KeyboardInterrupt, ""):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        endless(np.array(0))
    assert endless(np.array(6)) == 8


def check_saving_over_a_file_that_is_mapped(files):
    shutil.copy(files / "sample.iron", "à.iron")
    opening = "import castiron, numpy; old = castiron.load('à.iron', mmap=True)"
    with held_by_another_process(opening) as evaluate:
        castiron.load(files / "modèle.iron").save("à.iron")
        assert Path("à.iron").read_bytes() == (files / "modèle.iron").read_bytes()
        assert evaluate("old(numpy.ones((8, 16), 'f4'))[7, 15]") == "17.0"
    mapped = castiron.load("à.iron", mmap=True)
    mapped.save("à.iron")
    del mapped
    castiron.load("à.iron").save("à.iron")
    assert os.listdir() == ["à.iron"]


def check_saving_over_a_file_that_is_locked(files):
    Path("à.iron").write_text("old")
    Path("à.new.iron").write_text("the user's")
    with held_by_another_process("old = open('à.iron')") as evaluate:
        with raises(PermissionError, r"Another program has it open.*à\.new2\.iron"):
            castiron.load(files / "sample.iron").save("à.iron")
        flags = ["--model_path", files / "sample.iron", "--profile", "à.iron"]
        done = subprocess.run([sys.argv[2], *flags], capture_output=True, encoding="utf-8")
        assert done.returncode == 1 and "another program has it open" in done.stderr
        assert evaluate("old.read()") == "old"
    new = (files / "sample.iron").read_bytes()
    wanted = {"à.iron": b"old", "à.new.iron": b"the user's", "à.new2.iron": new}
    assert {file.name: file.read_bytes() for file in Path().iterdir()} == wanted


def check_the_commands(files):
    castiron_says("run", files / "modèle.iron", files / "entrée.npy", "-o", "résultat.npy")
    assert np.load("résultat.npy").tobytes() == np.load(files / "linux.npz")["first"].tobytes()
    assert "étage" in castiron_says("profile", files / "modèle.iron", "--seconds=0")
    report = json.loads(castiron_says("bench", files / "sample.iron", "--seconds=0", "--json"))
    assert report["peak_resident_bytes"] > 1 << 20


def check_every_module_imports_unless_it_needs_another_package(files):
    for found in pkgutil.walk_packages(castiron.__path__, "castiron.", onerror=lambda _: None):
        try:
            importlib.import_module(found.name.replace(".__main__", ""))
        except ModuleNotFoundError as error:
            assert error.name not in sys.stdlib_module_names, found.name
        except castiron.Error as error:
            assert "pip install" in str(error)


def check_a_childs_crash_and_hang_are_told(files):
    Path("child.py").write_text(
        "import ctypes, time\n"
        "from castiron._support import child_process\n"
        "def main(how):\n"
        "    child_process.MOST_MINUTES = 0.001 if how == 'hang' else 60\n"
        "    child_process.start_stage()\n"
        "    if how == 'crash': ctypes.windll.kernel32.ExitProcess(0xC0000005)\n"
        "    time.sleep(600)\n"
    )
    with mock.patch.object(sys, "path", [*sys.path, "."]):
        ends = [child_process.run_main("child", Path(how))[0] for how in ("crash", "hang")]
    assert list(map(child_process.ending, ends)) == [
        ("crashed", "Segmentation fault"),
        ("hung", "no result in 60 minutes"),
    ]


def check_weights_spill(files):
    array = np.arange(100_000.0)
    with mock.patch.multiple(spill, _KEPT_BYTES=0, _FILE_BYTES=1 << 20):
        spilled = spill.SpillStore().put(array)
    spill.release()
    assert spilled is not array and np.array_equal(spilled, array)


def check_commands_are_written_for_cmd(files):
    assert shell.join_command(["pip", "torch<3,>=2", "C:\\a"]) == 'pip "torch<3,>=2" C:\\a'
    assert shell.split_command('"C:\\My LLVM\\clang.exe" -v') == ["C:/My LLVM/clang.exe", "-v"]
    assert shell.split_command(sys.argv[2]) == [sys.argv[2]]


def check_a_folder_of_c_is_replaced_and_has_the_same_bytes(files):
    module = runpy.run_path(Path(castiron.__file__).parent / "_interop" / "c" / "folder.py")
    for text in ("old\n", "new\n"):
        module["write_folder"]("dossier é", [("src/model.c", [text])])
    assert Path("dossier é/src/model.c").read_bytes() == b"new\n"


if __name__ == "__main__":
    endings = {}
    for name, check in [each for each in globals().items() if each[0].startswith("check_")]:
        os.mkdir(name)
        with contextlib.chdir(name):
            try:
                check(Path(sys.argv[1]))
                endings[name] = "passed"
            except Exception:
                endings[name] = traceback.format_exc()
    print(json.dumps(endings))
