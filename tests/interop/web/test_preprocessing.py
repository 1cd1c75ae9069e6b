import json
import subprocess
from dataclasses import asdict
from pathlib import Path

import numpy as np

import castiron
from castiron.vision._preprocessing import Preprocessing

CASES = [
    Preprocessing("shortest_edge", (21, 0), "bicubic", crop=(18, 18), crop_rounding="even"),
    Preprocessing("shortest_edge", (30, 36), "lanczos", mean=(0.5, 0.4, 0.3), std=(1, 2, 3)),
    Preprocessing("stretch", (64, 16), "hamming", channels="BGR"),
    Preprocessing("stretch", (20, 25), "nearest"),
    Preprocessing("cover", (16, 16), "box", crop=(15, 16), channels="L", mean=(0,), std=(1,)),
    Preprocessing("fit", (32, 32), antialias=False, crop=(32, 32), fill=(114, 20, 200)),
]

SCRIPT = """
    import { readFileSync } from "node:fs";
    import { preprocess } from "./preprocessing.js";
    const { images, cases } = JSON.parse(readFileSync(0));
    const results = images.flatMap((image) => cases.map((each) => preprocess(image, each)));
    console.log(JSON.stringify(results.map(({ data, shape }) => [[...data], shape])));
"""


def test_it_is_within_a_level_or_two_of_pillow(tmp_path):
    (tmp_path / "package.json").write_text('{"type": "module"}')
    for name in ("preprocessing.js", "errors.js"):
        source = Path(castiron.__file__).parent / "_runtime" / "web" / name
        (tmp_path / name).write_bytes(source.read_bytes())
    draw = np.random.default_rng(0).integers
    # Where a filter overshoots and is clipped, the order of the axes shows, and Pillow varies it.
    arrays = [draw(64, 192, shape, np.uint8) for shape in [(37, 53, 3), (61, 29, 4)]]
    images = [{"data": x.ravel().tolist(), "height": len(x), "width": len(x[0])} for x in arrays]
    given = json.dumps({"images": images, "cases": list(map(asdict, CASES))})
    command = ["node", "--input-type=module", "-e", SCRIPT]
    found = json.loads(subprocess.check_output(command, input=given, cwd=tmp_path, text=True))
    expected = [case(array)[0] for array in arrays for case in CASES]
    for (data, shape), want in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.reshape(data, shape), want, rtol=0, atol=2.01 / 255)
