// One engine of web.py, in a page or in node. There, each request and answer is a line of JSON.

const isNode = !globalThis.location;
const fs = isNode && (await import("node:fs/promises"));

async function read(path) {
  const url = new URL(path, import.meta.url);
  return new Uint8Array(isNode ? await fs.readFile(url) : await (await fetch(url)).arrayBuffer());
}

const leaves = (x) => (x?.data ? [x] : Object.values(x ?? {}).flatMap(leaves));

// Each gives a function from typed arrays to typed arrays.
const LOADERS = {
  async castiron(data, shape, threads) {
    const model = await (await import("./castiron/model.js")).load({ threads });
    if (model.threads !== threads) throw new Error(`only ${model.threads} threads started`);
    return async () => leaves(await model.run({ [model.inputs[0].name]: { data, shape } }));
  },
  async "onnxruntime-web"(data, shape, threads) {
    const ort = await import(`./peer/dist/${isNode ? "ort.node.min.mjs" : "ort.wasm.min.mjs"}`);
    ort.env.wasm.numThreads = threads;
    const options = { executionProviders: ["wasm"], graphOptimizationLevel: "all" };
    const session = await ort.InferenceSession.create(await read("model.onnx"), options);
    return async () => {
      const results = await session.run({ [session.inputNames[0]]: new ort.Tensor(data, shape) });
      return session.outputNames.map((name) => results[name]);
    };
  },
};

let call, results;

async function timed() {
  const start = performance.now();
  results = await call();
  return performance.now() - start;
}

export const REQUESTS = {
  /** Returns the milliseconds of the first call. */
  async load(engine, dtype, shape, threads) {
    const Type = dtype === "int64" ? BigInt64Array : Float32Array;
    call = await LOADERS[engine](new Type((await read("input.bin")).buffer), shape, threads);
    return timed();
  },
  async turn(seconds) {
    const times = [];
    for (let total = 0; total < 1000 * seconds; total += times.at(-1)) times.push(await timed());
    return times;
  },
  /** Those of the last call, in base64. */
  results: () =>
    results.map(({ data }) => {
      const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
      return isNode ? Buffer.from(bytes).toString("base64") : bytes.toBase64();
    }),
};

if (isNode) {
  const { createInterface } = await import("node:readline");
  for await (const line of createInterface(process.stdin)) {
    const [name, ...parameters] = JSON.parse(line);
    console.log(JSON.stringify(await REQUESTS[name](...parameters)));
  }
}
