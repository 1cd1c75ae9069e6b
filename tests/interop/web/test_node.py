import math
import shutil

import pytest
import torch

from interop.web.exported import DTYPES, ODD, RELAXED, assert_close, in_node


@pytest.mark.parametrize("flags", [[], [RELAXED]])
def test_dynamic_sizes_give_the_same_bits_at_any_thread_count(net, modules, flags):
    xs = [torch.rand(shape) * 255 for shape in [(4, 8, 48, 32), (1, 8, 5, 32)]]
    body = """
        const found = [];
        for (const threads of [1, 2, 5]) {
          const model = await load(given.folder, { threads, relaxedSimd: given.relaxed });
          const ys = await Promise.all(given.xs.map((x) => model.run({ x })));
          found[0] ??= ys;
          const same = ys.every(({ data }, i) => data.every((y, j) => y === found[0][i].data[j]));
          found.push([model.threads, model.relaxedSimd, same]);
        }
        return found;
    """
    relaxed = bool(flags)
    ys, *facts = in_node(net, body, {"xs": xs, "folder": net.name, "relaxed": relaxed}, flags)
    assert facts == [[threads, relaxed, True] for threads in (1, 2, 5)]
    for x, y in zip(xs, ys, strict=True):
        assert_close(y, modules["picture"](x))


def test_nesting_names_and_sizes_from_data(net, modules):
    ids, weights = torch.tensor([9, 0, 5, 4, 8]), {ODD: torch.rand(5)}
    body = """
        const model = (await load()).method(given.name);
        const result = await model.run({ ids: [9, 0, 5n, 4, 8], weights: given.weights, scale: 2 });
        const none = await model.run({ ids: [0, 1], weights: { [given.name]: [1, 1] } });
        return [result, none[given.name][0], model.methods, model.inputs[0]];
    """
    result, none, methods, port = in_node(net, body, {"name": ODD, "weights": weights})
    want = modules["lookup"](ids, weights)
    assert_close(result["__proto__"], want["__proto__"])
    assert (result[ODD][0].tolist(), result[ODD][1], none.shape) == ([9, 5, 8], None, (0,))
    assert methods == ["forward", ODD, "count", "write", "types"]
    assert port == {"name": "ids", "dtype": "int64", "shape": [{"min": 2, "max": 9, "name": ""}]}


def test_state_seeds_and_written_inputs(net):
    body = """
        const model = (await load({ threads: 1 })).method("count"), other = await load();
        const x = Float32Array.of(1, 2, 3);
        const [first, second] = await Promise.all([model.run({ x }), model.run({ x })]);
        const apart = await other.method("count").run({ x: [0, 0, 0] });
        model.reset();
        const again = await model.run({ x: [0, 0, 0] });
        const seeded = [];
        for (const seed of [7, 2n ** 64n - 1n, 7n]) {
          model.seed(seed);
          seeded.push((await model.run({ x: [1, 1, 1] }))[1]);
        }
        return [[...x], first, second, apart, again, seeded];
    """
    x, first, second, apart, again, seeded = in_node(net, body)
    assert x == [4, 8, 12]
    totals = [call[0].tolist() for call in (first, second, apart, again)]
    assert totals == [[2, 4, 3], [4, 8, 9], [1, 2, 0], [1, 2, 0]]
    draws = [tuple(x.tolist()) for x in (first[1], second[1], again[1], *seeded)]
    assert [draws.index(each) for each in draws] == [0, 1, 0, 3, 4, 3]


def test_a_written_input_shares_no_memory(net):
    body = """
        const model = (await load({ threads: 1 })).method("write"), list = [1, 2];
        const all = Float32Array.of(1, 2, 3, 4), x = all.subarray(0, 2);
        const shared = [{ x: list, y: list }, { x, y: { data: all.subarray(1, 3) } }];
        const messages = await Promise.all(shared.map((each) => failure(() => model.run(each))));
        return [messages, await model.run({ x, y: all.subarray(2) }), [...all]];
    """
    messages, result, left = in_node(net, body)
    refusal = "the model writes to input 'x', so it must not share memory with input 'y'"
    assert messages == [f"InputError: {refusal}; pass a copy"] * 2
    assert (result.tolist(), left) == ([5, 8], [2, 4, 3, 4])


def test_every_dtype_and_scalar_maths(net, modules):
    reals = torch.tensor([1 + 2**-11, 1 + 3 * 2**-8, -3e-6, 65519, 65520, math.nan, -math.inf, 0.1])
    whole = torch.tensor([2**63 - 1, -(2**62) - 1, 2**31, -32769, 128, -1, 0, 1])
    given = [torch.linspace(0.1, 30, 8).double(), reals, reals]
    given += [whole.to(getattr(torch, name)) for name in DTYPES[3:]]
    body = 'return (await load()).method("types").run({ xs: given });'
    flipped, maths = in_node(net, body, given)
    xs = [x.to(getattr(torch, name)) for x, name in zip(given, DTYPES, strict=True)]
    want = modules["types"](xs)
    torch.testing.assert_close(flipped, want[0], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(maths, want[1], rtol=1e-14, atol=1e-14)


WRONG_CALLS = {
    "model.run()": "InputError: forward is missing the input 'x'",
    "model.run(x)": "InputError: forward needs an object with keys [x], got Float32Array",
    "model.run({ x, y: x })": "keys [x], got an object with keys [x,y]",
    "model.run({ x })": "[1..4, 8, 4..48, 32], got no shape. Give it as {data, shape}",
    "model.run({ x: { data: x, shape: [1, 8, 2, 64] } })": "32], got [1, 8, 2, 64]",
    "model.run({ x: { data: x, shape: [1, 8, 5, 32] } })": "it needs 1280 elements; got 1024",
    "model.run({ x: new Float64Array(4) })": "a Float32Array or an array of numbers; got Float64",
    "model.run({ x: null })": "an array of numbers; got null",
    "lookup({ data: [1, 2], dims: [2, 1] })": "input 'ids' needs shape [2..9], got [2, 1]",
    "lookup([1, 2.5])": "numbers that fit int64; element 1 is 2.5",
    "lookup([1])": "input 'ids' needs shape [2..9], got 1 elements",
    "lookup([1, 2, 3])": "must be ids.shape[0]; got 'ids' [3], ",
    "lookup([1, 2], { mode: 'max' })": """'mode' was fixed to "sum" at the export, got "max\"""",
    "lookup([1, 10])": f"RunError: {ODD} (conftest.py:",
    "model.method('toString')": 'InputError: there is no method "toString"; the model has forward',
    "model.seed(-1)": "InputError: seed must be an integer from 0 to 2**64 - 1, got -1",
    "load({ threads: 0 })": "InputError: threads must be an integer from 1 to 64, got 0",
    "load({ thread: 2 })": "InputError: load takes the options threads",
    "load(x.buffer)": "InputError: load takes the options threads, relaxedSimd, weights; got Array",
    "load({ relaxedSimd: 'false' })": "InputError: relaxedSimd must be true or false",
    "load(3)": "InputError: load needs the URL of the export's folder, got 3",
    "(await lookup([1, 2]), model.dispose(), model.dispose(), lookup([1, 2]))": "been disposed of",
}


def test_wrong_calls_are_refused(net):
    body = f"""
        const model = await load({{ threads: 2 }}), x = new Float32Array(1024), found = [];
        const lookup = (ids, rest) =>
          model.method(given).run({{ ids, weights: {{ [given]: [1, 1] }}, ...rest }});
        for (const call of [{", ".join(f"async () => {call}" for call in WRONG_CALLS)}]) {{
          found.push(await failure(call));
        }}
        return found;
    """
    for message, expected in zip(in_node(net, body, ODD), WRONG_CALLS.values(), strict=True):
        assert expected in message


def test_wrong_files_are_refused(net, tmp_path):
    weights, code = ((net / name).read_bytes() for name in ("weights.bin", "model.wasm"))
    cases = [
        ("weights.bin", None, "weights.bin: cannot read the weights: ENOENT"),
        ("weights.bin", weights[:-1], f"has {len(weights) - 1} bytes of the {len(weights)}"),
        ("weights.bin", weights + b"\0", f"has more than the {len(weights)} bytes"),
        ("weights.bin", bytes([weights[0] ^ 1]) + weights[1:], "is damaged, or from another"),
        ("model.wasm", None, "model.wasm: cannot load the WebAssembly: ENOENT"),
        ("model.wasm", code[:1000], "model.wasm: cannot load the WebAssembly"),
        ("model.wasm", code[:-1] + b"!", "is not from the same export as model.js"),
    ]
    for number, (name, contents, _) in enumerate(cases):
        file = shutil.copytree(net, tmp_path / str(number)) / name
        file.unlink() if contents is None else file.write_bytes(contents)
    body = """
        const found = [], weights = fs.readFileSync(`${given.at(-1)}/weights.bin`);
        for (const x of given) found.push(await failure(() => load(x, { relaxedSimd: false })));
        await load(given[0], { weights });
        await load(`${given[0]}/model.js`, { weights: `${given.at(-1)}/weights.bin` });
        return found;
    """
    messages = in_node(net, body, [str(tmp_path / str(x)) for x in range(len(cases))])
    for message, (_, _, expected) in zip(messages, cases, strict=True):
        assert message.startswith("LoadError: ") and expected in message


def test_disposal_ends_the_workers(net):
    body = """
        const ended = [];
        process.on("worker", (worker) => ended.push(new Promise((end) => worker.on("exit", end))));
        const [model, timer] = [await load({ threads: 3 }), setInterval(gc, 20)];
        await load({ threads: 2 }); // dropped
        model.dispose();
        const codes = await Promise.all(ended);
        clearInterval(timer);
        return codes;
    """
    assert in_node(net, body, flags=["--expose-gc"]) == [0, 0, 0]
