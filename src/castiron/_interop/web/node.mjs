// Makes calls for node.py, on the export in the current folder. Each request and answer is a line of
// JSON, and each tensor is a file that is named by its place among the ports.
import { readFileSync, writeFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";
import { setFlagsFromString } from "node:v8";

const exported = (name) => import(pathToFileURL(name));
const { description } = await exported("model.js");
const { suitsRelaxedBuild } = await exported("runtime/features.js");
const { Instance } = await exported("runtime/instance.js");
const { STORAGE } = await exported("runtime/tensors.js");

if (parseInt(process.versions.node) === 20) setFlagsFromString("--experimental-wasm-relaxed-simd");
const [code, weights] = [process.argv[2], "weights.bin"].map((name) => pathToFileURL(name));
const canRun = suitsRelaxedBuild(description) || !process.argv[2].includes("relaxed");
const instance = canRun && (await Instance.load(description, code, weights, 1));
console.log(JSON.stringify({ canRun }));

function run({ method, shapes }) {
  const inputs = description.methods[method].inputs.map(({ dtype }, i) => {
    const { buffer } = new Uint8Array(readFileSync(`${i}.port`));
    return { data: new STORAGE[dtype](buffer), shape: shapes[i] };
  });
  const ports = [...inputs, ...instance.run(method, inputs)];
  ports.forEach(({ data }, i) => writeFileSync(`${i}.port`, data));
  return { shapes: ports.map(({ shape }) => shape) };
}

for await (const line of createInterface(process.stdin)) {
  const request = JSON.parse(line);
  try {
    console.log(JSON.stringify(request.reset ? (instance.reset() ?? {}) : run(request)));
  } catch (error) {
    console.log(JSON.stringify({ error: error.message }));
  }
}
