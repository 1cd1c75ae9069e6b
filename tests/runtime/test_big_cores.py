"""The default number of threads on Linux and Android, for machines that a folder describes."""

import pytest

from .native import gcc, output_of
from .sample import HERE, RUNTIME
from .test_native import write_all

A53, A55, A510, A520 = 0x410FD034, 0x412FD050, 0x411FD461, 0x410FD801
A72, A76, A715, X1, X3 = 0x410FD083, 0x414FD0B0, 0x411FD4D0, 0x411FD440, 0x411FD4E0
KRYO_SILVER, KRYO_GOLD, UNKNOWN = 0x51DF805E, 0x51DF804E, 0x6D0F0010
FILES = {
    "ids": "regs/identification/midr_el1",
    "capacities": "cpu_capacity",
    "siblings": "topology/thread_siblings_list",
    "kilohertz": "cpufreq/cpuinfo_max_freq",
}


def machine(atoms=None, **columns):
    files = {"sys/devices/cpu_atom/cpus": f"{atoms}\n"} if atoms else {}
    for kind, values in columns.items():
        for cpu, value in enumerate(values):
            text = f"{value:#018x}" if kind == "ids" else value
            files[f"sys/devices/system/cpu/cpu{cpu}/{FILES[kind]}"] = f"{text}\n"
    return files


def pairs(cores):
    return [f"{cpu & ~1}-{cpu | 1}" for cpu in range(2 * cores)]


PHONE = machine(ids=[A510] * 3 + [A715] * 4 + [X3], capacities=[280] * 3 + [855] * 4 + [1024])
LAPTOP = machine(atoms="12-19", siblings=[*pairs(6), *range(12, 20)])
# The files, the first and the last CPU that the process may use, and the threads.
CASES = {
    "a phone": (PHONE, 0, 7, 5),
    "an app in the background": (PHONE, 0, 2, 3),
    "part of a phone": (PHONE, 1, 4, 2),
    "weak middle cores": (
        machine(
            ids=[A55] * 4 + [A76] * 2 + [X1] * 2, capacities=[160] * 4 + [498] * 2 + [1024] * 2
        ),
        *(0, 7, 4),
    ),
    "strong little cores": (
        machine(ids=[A55] * 4 + [A76] * 4, capacities=[530] * 4 + [1024] * 4),
        *(0, 7, 4),
    ),
    "no capacities": (machine(ids=[A72] * 2 + [A53] * 4), 0, 5, 2),
    "Qualcomm's names": (machine(ids=[KRYO_SILVER] * 6 + [KRYO_GOLD] * 2), 0, 7, 2),
    "Armv9": (machine(ids=[A520] * 2 + [A715] * 6), 0, 7, 6),
    "unknown little cores": (
        machine(ids=[UNKNOWN] * 8, capacities=[400] * 2 + [1024] * 6),
        0,
        7,
        6,
    ),
    "only big cores": (machine(ids=[UNKNOWN] * 8, capacities=[765] * 6 + [1024] * 2), 0, 7, 8),
    "only little cores": (machine(ids=[A53] * 8, capacities=[768] * 4 + [1024] * 4), 0, 7, 8),
    "a hybrid x86": (LAPTOP, 0, 19, 6),
    "its efficient cores": (LAPTOP, 12, 19, 8),
    "a scattered list": (machine(atoms="2-5,8,10-11"), 0, 11, 5),
    "a server with favoured cores": (
        machine(
            siblings=pairs(32),
            kilohertz=[3_900_000] * 8 + [3_700_000] * 40 + [2_400_000] * 16,
            capacities=[1024] * 8 + [971] * 40 + [630] * 16,
        ),
        *(0, 63, 32),
    ),
    "nothing to read": ({}, 0, 1499, 1500),
    "nonsense": (machine(atoms="-,x", capacities=["?", 1024, "", 3]), 0, 3, 4),
}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    built = tmp_path_factory.mktemp("cores") / "driver"
    sources = HERE / "cores_driver.c", RUNTIME / "system_linux.c", RUNTIME / "message.c"
    gcc("-fsanitize=address,undefined", "-fno-sanitize-recover=all", *sources, "-o", built)
    return built


@pytest.mark.parametrize("case", CASES)
def test_only_big_cores_count(driver, tmp_path, case):
    files, first, last, threads = CASES[case]
    write_all(tmp_path, files)
    assert int(output_of(driver, tmp_path, str(first), str(last))) == threads
