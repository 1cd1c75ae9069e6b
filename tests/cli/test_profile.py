"""`castiron inspect` and `castiron profile`, with the page in a real browser."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from runtime.native import output_of, runner
from selenium import webdriver
from selenium.webdriver.common.by import By
from torch import nn

import castiron
from castiron._cli import main
from castiron._cli.reports.times import file_hash
from castiron._runtime.opened import open_method
from castiron._runtime.program import from_bundle

MARKUP = "</script><!--<img src=x onerror=alert(1)>&amp;$data\"'" + "long" * 20
STEPS = ["", "body.0", "body.1", MARKUP, "head"]
MICROSECONDS = [0, 100, 300, 500, 100]
CLIPPED = """return [...document.querySelectorAll("html, section, footer, td, th, #timeline div")]
    .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.textContent)"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
        self.odd, self.head = nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, x):
        early = self.body[0](x)
        return self.head(self.odd(self.body[1](early).relu()) + early)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """`model.iron`, and `far.iron`: the same for a CPU that there is not, with a device's times."""
    folder = tmp_path_factory.mktemp("profile")
    opened = open_method(castiron.compile(Net().eval(), (torch.randn(10, 32),), verify=False))
    layers = (replace(x, module=x.module.replace("odd", MARKUP)) for x in opened.routine.layers)
    build = replace(opened.build, routines=(replace(opened.routine, layers=tuple(layers)),))
    for name, features in (("model", build.features), ("far", ("not_invented_yet",))):
        builds = (replace(build, features=features),)
        from_bundle(replace(opened.bundle, builds=builds)).save(folder / f"{name}.iron")
    runs = [[each * scale for each in MICROSECONDS] for scale in (900, 1000, 7000)]
    times = {"method": "forward", "target": build.target, "threads": 4, "runs": runs}
    times["file"] = file_hash(memoryview((folder / "far.iron").read_bytes()))
    (folder / "times.json").write_text(json.dumps(times))
    return folder


@pytest.fixture
def run(files, monkeypatch, capsys):
    monkeypatch.chdir(files)

    def run(command, status=0):
        assert main(command.split()) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_inspect_shows_layers_weights_and_attachments(run):
    report = json.loads(run("inspect far.iron --json"))
    [target] = report["targets"]
    layers = target["methods"][0]["layers"]
    assert [layer["module"] for layer in layers] == STEPS
    assert all(layer["source"].startswith("test_profile.py:") for layer in layers[1:])
    assert layers[1]["weights_bytes"] == pytest.approx(4 * (32 * 32 + 32), rel=0.5)  # as packed
    assert sum(layer["weights_bytes"] for layer in layers) <= target["weights_bytes"]
    assert [each["name"] for each in report["attachments"]] == [f"steps/{target['name']}"]
    text = run("inspect far.iron")
    assert f"attachment steps/{target['name']}" in text
    assert f"{layers[1]['weights_bytes'] / 1000:.1f} kB  body.0" in text


def test_a_devices_times_give_time_speed_and_share(run):
    report = json.loads(run("profile far.iron --times times.json --json"))
    assert (report["ms"], report["threads"], report["runs"]) == (1.0, 4, 3)
    assert [layer["share"] for layer in report["layers"]] == [0, 0.1, 0.3, 0.5, 0.1]
    flops = 2 * 10 * 32 * 32
    assert report["layers"][2]["gflops"] == pytest.approx(flops / 300e3)
    assert [(x["module"], x["steps"], x["ms"]) for x in report["modules"]] == [
        ("body", [1, 2], 0.4),
        ("body.0", [1], 0.1),
        ("body.1", [2], 0.3),
        (MARKUP, [3], 0.5),
        ("head", [4], 0.1),
    ]
    assert report["modules"][0]["gflops"] == pytest.approx(2 * flops / 400e3)
    rows = [line.split() for line in run("profile far.iron --times times.json").splitlines()]
    assert ["2", "0.400", "40.0%", "0.1", "body"] in rows


def test_layers_have_the_shapes_that_they_take_and_give(run):
    layers = json.loads(run("profile far.iron --times times.json --json"))["layers"]
    wide = "float32[10, 32]"
    assert [layer["inputs"] for layer in layers] == [[], [wide], [wide], [wide, wide], [wide]]
    assert layers[-1]["outputs"] == ["float32[10, 8]"]


def test_a_file_with_no_shapes_or_no_step_map_still_profiles(run):
    bundle = open_method(castiron.load("model.iron")).bundle
    [(name, steps)] = bundle.attachments.items()
    for attachments in ({name: json.dumps(json.loads(bytes(steps))[:-1]).encode()}, {}):
        from_bundle(replace(bundle, attachments=attachments)).save("old.iron")
        layers = json.loads(run("profile old.iron --seconds 0 --json --html old.html"))["layers"]
        assert [(x["module"], x["outputs"]) for x in layers] == [(step, []) for step in STEPS]


def test_the_runners_times_are_reported(run, files):
    output_of(runner(), "--model_path=model.iron", "--num_executions=3", "--profile=device.json")
    runs = json.loads((files / "device.json").read_text())["runs"]
    layers = json.loads(run("profile model.iron --times device.json --json"))["layers"]
    assert [layer["ms"] for layer in layers] == list(np.median(runs, axis=0) / 1e6)
    assert all(layer["gflops"] > 0 for layer in layers[1:])
    # It has the same method, target and steps.
    assert "another .iron file" in run("profile far.iron --times device.json", status=1)


def test_profiling_here_needs_no_torch(files):
    script = "import sys; sys.modules['torch'] = None; import castiron.__main__"
    arguments = "profile model.iron --seconds 0 --threads 1 --json --html here.html".split()
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=files)
    layers = json.loads(printed)["layers"]
    assert all(layer["ms"] > 0 and layer["gflops"] > 0 for layer in layers[1:])
    assert sum(layer["share"] for layer in layers) == pytest.approx(1)


def test_no_speed_is_claimed_for_smaller_inputs(run):
    sizes = ({0: torch.export.Dim("rows", max=64)},)
    model, x = nn.Linear(4, 4).eval(), torch.ones(2, 4)
    castiron.compile(model, (x,), dynamic_shapes=sizes, verify=False).save("dynamic.iron")
    np.save("x.npy", x)
    assert json.loads(run("profile dynamic.iron --seconds 0 --json"))["gflops"] > 0
    report = json.loads(run("profile dynamic.iron x.npy --seconds 0 --json"))
    assert report["gflops"] is None
    assert report["layers"][1]["outputs"] == ["float32[rows, 4]"]


def test_the_trace_nests_layers_in_their_modules(run, files):
    run("profile far.iron --times times.json --trace trace.json")
    begun, slices = [], []
    for event in json.loads((files / "trace.json").read_text())["traceEvents"]:
        if event["ph"] == "B":
            begun.append(event)
        elif event["ph"] == "E":
            slices.append((*(x["name"] for x in begun), begun.pop()["ts"], event["ts"]))
    assert not begun
    assert ("forward", "body", "body.1", "linear + relu", 100, 400) in slices
    assert ("forward", "body", 0, 400) in slices
    assert ("forward", MARKUP, 400, 900) in slices
    assert slices[-1] == ("forward", 0, 1000)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "decode"}, "no method 'decode'"),
        ({"target": "wasm32"}, "for the target 'wasm32'"),
        ({"runs": [[1, 2]]}, "they are for 2 steps, and this one has 5"),
        ({"runs": []}, "holds no times"),
        ({"runs": [[1, 2, 3, 4, -5]]}, "holds no times"),
        ({"runs": [[1, 2, 3, 4, "5"]]}, "holds no times"),
        ({"runs": 3}, "holds no times"),
    ],
)
def test_times_that_do_not_fit_are_refused(run, files, change, message):
    times = json.loads((files / "times.json").read_text())
    (files / "bad.json").write_text(json.dumps(times | change))
    assert message in run("profile far.iron --times bad.json", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("far.iron", "not_invented_yet"),
        ("far.iron --times model.iron", "holds no times"),
        ("far.iron --times times.json --threads 2", "runs nothing"),
        ("far.iron --times times.json --trace times.json", "would overwrite the input"),
        ("model.iron --html same --trace ./same", "a file of their own"),
    ],
)
def test_mistakes_are_named(run, arguments, message):
    assert message in run(f"profile {arguments}", status=1)


@pytest.fixture
def browser():
    chromium, driver = map(shutil.which, ("chromium", "chromedriver"))
    assert chromium and driver, "install chromium and chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.add_argument("--headless")
    options.add_argument("--no-sandbox")  # which a container cannot give it
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.add_argument("--window-size=1300,1200")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def test_the_page_in_a_browser(run, files, browser):
    run("profile far.iron --times times.json --html page.html")
    browser.get((files / "page.html").as_uri())

    def find(selector):
        return browser.find_elements(By.CSS_SELECTOR, selector)

    def read(selector, what="textContent"):
        return [element.get_attribute(what) for element in find(selector)]

    assert read("#slowest td:first-child")[:2] == [MARKUP, "body.1"]
    assert read("#slowest .share")[:2] == ["50.0%", "30.0%"]
    assert MARKUP in read("#details dd")
    assert MARKUP in read("#timeline div")
    assert read("#layers .shapes")[-1].strip() == "[10, 32] → [10, 8]"
    assert not find("img, [src], [href]")
    assert sorted(read("#edges path", "data-steps")) == ["0 1", "1 2", "1 3", "2 3", "3 4"]
    assert [title.split(", ")[-1] for title in read("#arena title")] == [
        "steps 1 to 3",
        "steps 2 to 3",
        "steps 3 to 4",
    ]

    find("#arena rect")[0].click()
    assert read("#layers .chosen td:nth-child(2)") == ["body.0"]
    assert read("#details button") == ["1", "0", "2", "3"]  # itself, its source, its readers
    find("#details button")[-1].click()
    assert read("#layers .chosen td:nth-child(2)") == [MARKUP]

    whole, body = find("#timeline div")[:2]
    assert body.size["width"] == pytest.approx(0.4 * whole.size["width"], abs=1)
    body.click()
    assert read("#timeline [data-steps]", "data-steps") == ["1", "2"]

    find("#search")[0].send_keys("BODY")
    assert read("#layers tr:not(.dimmed)", "data-steps") == ["1", "2"]

    for width in (1300, 800, 360):
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        browser.refresh()
        assert browser.execute_script(CLIPPED) == []
    assert browser.get_log("browser") == []
