"""The runtime's C tests, and the DLL as an application gets it."""

import re
import shutil
from pathlib import Path

import pytest
from runtime import native, sample

import castiron
from castiron._runtime import building
from castiron._runtime.program import describe

from . import wine

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
START = sample.RUNTIME / "runner" / "main_windows.c"


def test_the_runtimes_drivers_pass(files, folder):
    helpers = [START, sample.RUNTIME / "runner" / "host_windows.c", HERE / "posix.c"]
    linked = building.windows_objects(folder, [*native.SOURCES, *helpers], "-O1")
    linked.append(building.windows_system_library(folder))

    def output_of(source, arguments, *more):
        flags = ("-include", str(HERE / "posix.h"), f"-I{sample.HERE}")
        objects = building.windows_objects(folder, [source], *flags)
        building.windows_link(folder, f"{source.stem}.exe", *objects, *linked, *more)
        return wine.output_of(folder / f"{source.stem}.exe", *arguments)

    counting = building.windows_objects(folder, [HERE / "allocations.c"])
    counting += ["-wrap:calloc", "-wrap:system_allocate"]
    small, large = [files / "sample.iron"], [files / "large.iron"]
    assert output_of(sample.HERE / "api_driver.c", small, *counting) == "passed\n"
    assert output_of(sample.HERE / "pool_driver.c", []) == "passed\n"
    wrap = "-wrap:system_start_thread"
    assert output_of(sample.HERE / "reading_driver.c", large, wrap) == "passed\n"
    cores = describe(castiron.load(files / "sample.iron")).threads
    assert output_of(HERE / "system_driver.c", small) == f"{cores} cores\npassed\n"


@pytest.mark.parametrize("name", ["castiron", "castiron_runner"])
def test_a_dll_is_small_hardened_and_needs_only_windows(prefix, name):
    dll = prefix / "bin" / f"{name}.dll"
    assert dll.stat().st_size < 80_000
    headers = native.output_of("objdump", "-p", dll)
    ours = {"kernel32", "ntdll", "ucrtbase", "api-ms-win-core-synch-l1-2-0", "castiron"}
    assert {"ucrtbase"} < set(re.findall(r"dll name: (.+)\.dll", headers.lower())) <= ours
    assert all(flag in headers for flag in ("DYNAMIC_BASE", "HIGH_ENTROPY_VA", "NX_COMPAT"))
    exported = set(re.findall(r"^\s+\[ *\d+\] (\w+)$", headers, re.MULTILINE))
    declared = set(re.findall(r"(castiron_\w+)\(\w", (prefix / "include/castiron.h").read_text()))
    declared -= {"castiron_parallel_for", "castiron_runner_main"}
    wanted = declared if name == "castiron" else {"castiron_runner_main"}
    assert {each for each in exported if "_python_" not in each} == wanted


def test_cmake_builds_the_examples_with_mingw(prefix, files, folder):
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(applications C)
        find_package(castiron 0.1 REQUIRED)
        add_executable(predict "{EXAMPLES}/c/predict.c")
        target_link_libraries(predict castiron::castiron)
        add_executable(run "{EXAMPLES}/delegate/run.c")
        target_link_libraries(run castiron::runner)
        add_custom_command(TARGET run POST_BUILD
          COMMAND cp $<TARGET_RUNTIME_DLLS:run> . COMMAND_EXPAND_LISTS VERBATIM)
    """)
    library = shutil.copytree(prefix, folder / "the library")
    settings = {"SYSTEM_NAME": "Windows", "C_COMPILER": "x86_64-w64-mingw32-gcc"}
    settings |= {"PREFIX_PATH": library, "C_FLAGS": "-Wall -Wextra -Werror"}
    native.output_of("cmake", ".", *(f"-DCMAKE_{k}={v}" for k, v in settings.items()), cwd=folder)
    native.output_of("cmake", "--build", folder)

    # Its `main` gets this name in the system's code page.
    shutil.copy(files / "sample.iron", folder / "un modèle.iron")
    said = wine.output_of(folder / "predict.exe", "un modèle.iron", cwd=folder)
    assert said == "'y' is largest at 127: 16.875\n"
    flags = ("--model_path", "delegated.iron", "--self-test")
    assert " passed: " in wine.output_of(folder / "run.exe", *flags, cwd=files)


def test_an_application_for_microsofts_abi_links_and_runs(prefix, files, folder):
    """clang stands in for MSVC, and lld-link for its linker."""
    (folder / "app.cpp").write_text("""
        #include <castiron.h>
        static_assert(sizeof(castiron_status) == 4 && sizeof(castiron_call) == 48, "");
        extern "C" __declspec(dllimport) void ExitProcess(unsigned);
        extern "C" void mainCRTStartup() {
          castiron_program *program;
          if (castiron_load_file("sample.iron", nullptr, &program, nullptr)) ExitProcess(1);
          ExitProcess(40 + castiron_get_method(program, 1)->input_count);
        }
    """)
    target = ("--target=x86_64-pc-windows-msvc", "-ffreestanding", *native.WARNINGS)
    native.output_of("clang", *target, "-I", prefix / "include", "-c", "app.cpp", cwd=folder)
    libraries = (str(prefix / "lib/castiron.lib"), building.windows_system_library(folder))
    building.windows_link(folder, "app.exe", "app.o", *libraries)
    shutil.copy(prefix / "bin/castiron.dll", folder)
    assert wine.finished(folder / "app.exe", cwd=files).returncode == 42
