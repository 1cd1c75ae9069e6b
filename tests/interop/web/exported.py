"""Exports models for the web, and runs JavaScript on them."""

import json
import subprocess

import numpy as np
import torch

from castiron._reference.answers import TOLERANCE, error

RELAXED = "--experimental-wasm-relaxed-simd"
DTYPES = "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
ODD = 'a"b`${c}*/</script>\\\n\u2028é'  # a name that must stay text

# Tensors cross JSON with their elements as strings, which keeps BigInt, NaN and infinity.
HELPERS = """
const encode = (value) => JSON.stringify(value ?? null, (_, x) =>
  ArrayBuffer.isView(x) ? [x.constructor.name, ...Array.from(x, String)] : x);
const decode = (text) => JSON.parse(text, (key, x) => key !== "data" ? x
  : globalThis[x[0]].from(x.slice(1), x[0] === "BigInt64Array" ? BigInt : Number));
const failure = async (call) => {
  try { await call(); } catch (error) { return `${error.name}: ${error.message}`; }
};
"""

_ARRAYS = {
    "Float32Array": torch.float32,
    "Float64Array": torch.float64,
    "BigInt64Array": torch.int64,
    "Int32Array": torch.int32,
    "Int16Array": torch.int16,
    "Int8Array": torch.int8,
    "Uint8Array": torch.uint8,
}


def encode(given):
    def tensor(x):
        x = x.to(torch.uint8) if x.dtype == torch.bool else x
        x = x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
        [name] = (name for name, dtype in _ARRAYS.items() if dtype == x.dtype)
        return {"data": [name, *map(json.dumps, x.flatten().tolist())], "shape": x.shape}

    return json.dumps(given, default=tensor)


def decode(text):
    def tensor(x):
        if x.keys() != {"data", "shape", "dtype"}:
            return x
        name, *elements = x["data"]
        values = torch.tensor(list(map(json.loads, elements)), dtype=_ARRAYS[name])
        return values.reshape(x["shape"]).to(getattr(torch, x["dtype"]))

    return json.loads(text, object_hook=tensor)


def in_node(folder, body, given=None, flags=()):
    """What the body of an async function returns. It sees `load` and `given`. The process must end
    by itself."""
    script = f"""
        import {{ load }} from {json.dumps((folder / "model.js").as_uri())};
        import * as fs from "node:fs";
        {HELPERS}
        const given = decode(fs.readFileSync(0, "utf8"));
        console.log(encode(await (async () => {{ {body} }})()));
    """
    command = ["node", *flags, "--input-type=module", "-e", script]
    done = subprocess.run(
        command, input=encode(given), cwd=folder.parent, capture_output=True, text=True, timeout=600
    )
    assert (done.returncode, done.stderr) == (0, "")
    return decode(done.stdout)


def in_page(browser, module, body, given=None):
    """The same in the open page. `module` is the URL of model.js."""
    script = f"""
        const [module, text, done] = arguments;
        {HELPERS}
        const given = decode(text);
        import(module).then(async ({{ load }}) => {{ {body} }})
          .then((value) => done(encode(value)), (error) => done(encode(error.stack)));
    """
    return decode(browser.execute_async_script(script, module, encode(given)))


def assert_close(got, want):
    assert got.dtype == want.dtype
    assert error(*(np.asarray(x.detach().double()) for x in (got, want))) <= TOLERANCE
