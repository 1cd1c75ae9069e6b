import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from vision.small_models import NAMES, save_vit

from harness.browser import chromium, served
from interop.web.exported import assert_close, in_page

EXAMPLE = Path(__file__).parents[3] / "examples" / "web" / "serve.py"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.mark.parametrize(("isolated", "threads"), [(True, 3), (False, 1)])
def test_a_page_has_threads_only_if_it_is_isolated(net, modules, browser, isolated, threads):
    x = torch.rand(4, 8, 48, 32) * 255
    body = """
        const [one, many] = [await load({ threads: 1 }), await load("/", { threads: 3 })];
        const y = await one.run({ x: given });
        let same = true;
        for (let call = 0; call < 20; call++) {
          same &&= (await many.run({ x: given })).data.every((value, i) => value === y.data[i]);
        }
        many.dispose();
        const missing = await failure(() => load({ weights: "absent.bin" }));
        return [y, [many.threads, many.relaxedSimd, same], missing];
    """
    with served(net, isolated) as url:
        browser.get(url)
        y, facts, missing = in_page(browser, "/model.js", body, x)
    assert_close(y, modules["picture"](x))
    assert facts == [threads, True, True]
    assert (
        missing == f"LoadError: {url}/absent.bin: cannot read the weights: the server answered 404"
    )


DROP = """
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(arguments[0])], "dropped"));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
"""


def test_the_example_classifies_a_dropped_photograph(browser, tmp_path):
    model = save_vit(tmp_path / "vit")
    runpy.run_path(EXAMPLE)["build"](str(tmp_path / "vit"), tmp_path / "site")
    photograph = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 70, 3), np.uint8))
    photograph.save(tmp_path / "photograph.png")
    processor = transformers.ViTImageProcessorPil.from_pretrained(tmp_path / "vit")
    want = model(**processor(photograph, return_tensors="pt")).logits[0].softmax(0).topk(5)

    def read(selector):
        found = browser.find_elements(By.CSS_SELECTOR, selector)
        return [element.get_attribute("textContent") for element in found]

    def drop(contents, status):
        browser.execute_script(DROP, list(contents))
        WebDriverWait(browser, 100, 0.05).until(lambda _: status in read("#status")[0])

    with served(tmp_path / "site") as url:
        browser.get(url)
        drop(b"no image", "cannot read this as an image")
        drop((tmp_path / "photograph.png").read_bytes(), "classified in")
    assert read("li :first-child") == [NAMES[i] for i in want.indices]
    shares = [float(text.removesuffix("%")) / 100 for text in read("li :last-child")]
    assert shares == pytest.approx(want.values.tolist(), abs=0.002)
