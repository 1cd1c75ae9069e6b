// What users call: `load`, and the model that it gives.
import { assign, flatten, unflatten } from "./arguments.js";
import { InputError, LoadError, RunError, describe } from "./errors.js";
import { suitsRelaxedBuild } from "./features.js";
import * as host from "./host.js";
import { Instance } from "./instance.js";
import { STORAGE, checkApart, fromPort, toPort, writeBack } from "./tensors.js";

const MOST_THREADS = 64; // as in steps.c
const OPTIONS = ["threads", "relaxedSimd", "weights"];
const OWN_FILE = /\/(model\.js|model\.wasm|model\.relaxed\.wasm|weights\.bin)$/;

// Workers hold the memory, so those of a model that is dropped must be told to end.
const dropped = new FinalizationRegistry((instance) => instance.stop());

/** `files` has the URL of each file beside model.js. `Kind` is Model, or a subclass. */
export async function loadModel(description, files, Kind, place, options) {
  if (typeof place === "object" && !(place instanceof URL) && options === undefined) {
    [place, options] = [undefined, place];
  }
  const { threads, relaxedSimd = true, weights } = checkedOptions(options ?? {});
  const folder = place === undefined ? undefined : await folderAt(place);
  const locate = (name) => (folder ? new URL(name, folder) : files[name]);
  const isRelaxed = relaxedSimd && suitsRelaxedBuild(description);
  const instance = await Instance.load(
    description,
    locate(isRelaxed ? "model.relaxed.wasm" : "model.wasm"),
    weights === undefined ? locate("weights.bin") : await sourceOf(weights),
    host.hasThreads ? (threads ?? (await usualThreads())) : 1,
  );
  const loaded = { description, instance, threads: instance.threads, isRelaxed };
  dropped.register(loaded, instance, loaded);
  return new Kind(loaded, 0);
}

function checkedOptions(options) {
  const isPlain = typeof options === "object" && !(Symbol.toStringTag in options); // unlike bytes
  if (!isPlain || Object.keys(options).some((key) => !OPTIONS.includes(key))) {
    throw new InputError(`load takes the options ${OPTIONS.join(", ")}; got ${describe(options)}`);
  }
  const { threads = 1, relaxedSimd = true } = options;
  if (typeof relaxedSimd !== "boolean") {
    throw new InputError(`relaxedSimd must be true or false, got ${describe(relaxedSimd)}`);
  }
  if (Number.isInteger(threads) && threads >= 1 && threads <= MOST_THREADS) return options;
  throw new InputError(
    `threads must be an integer from 1 to ${MOST_THREADS}, got ${describe(threads)}`,
  );
}

/** No engine tells which cores are physical or fast, so of many it takes half. */
async function usualThreads() {
  const cores = await host.logicalCores();
  return Math.max(Math.min(cores, Math.max(cores >> 1, 4), 8), 1);
}

async function urlOf(place, what) {
  if (typeof place !== "string" && !(place instanceof URL)) {
    throw new InputError(`${what}, got ${describe(place)}`);
  }
  return host.toUrl(place).catch((cause) => {
    throw new LoadError(`${describe(place)} is not a URL`, { cause });
  });
}

async function folderAt(place) {
  const url = await urlOf(place, "load needs the URL of the export's folder");
  url.pathname = url.pathname.replace(OWN_FILE, "/").replace(/\/?$/, "/");
  return url;
}

async function sourceOf(weights) {
  if (weights instanceof ArrayBuffer) return new Uint8Array(weights);
  if (!ArrayBuffer.isView(weights)) return urlOf(weights, "weights needs a URL or bytes");
  return new Uint8Array(weights.buffer, weights.byteOffset, weights.byteLength);
}

const publicPort = ({ name, dtype, shape }) => ({ name, dtype, shape: structuredClone(shape) });

export class Model {
  #loaded;
  #index;

  constructor(loaded, index) {
    const { methods, labels } = loaded.description;
    this.#loaded = loaded;
    this.#index = index;
    this.methods = methods.map((method) => method.name);
    this.inputs = methods[index].inputs.map(publicPort);
    this.outputs = methods[index].outputs.map(publicPort);
    this.labels = [...(labels?.names ?? [])];
    this.threads = loaded.threads;
    this.relaxedSimd = loaded.isRelaxed;
  }

  /** It never awaits, so calls run in the order in which they are made, and cannot overlap. */
  async run(inputs) {
    const method = this.#loaded.description.methods[this.#index];
    const [values, ports] = [flatten(method, inputs), method.inputs];
    const given = ports.map((port, i) => toPort(values[i], port));
    const copied = method.assignments.map((each) => each.input).filter((i) => i !== undefined);
    for (const i of copied) given[i].data = new STORAGE[ports[i].dtype](given[i].data);
    const written = [...given.keys()].filter((i) => ports[i].written && !copied.includes(i));
    for (const i of written) checkApart(values, ports, i);

    const results = this.#instance.run(this.#index, given);

    const outputs = results.map((result, i) => fromPort(result, method.outputs[i]));
    for (const i of written) writeBack(values[i], given[i], ports[i]);
    for (const { keys, input, output } of method.assignments) {
      assign(inputs, keys, outputs[output] ?? fromPort(given[input], ports[input]));
    }
    return unflatten(method.result, outputs);
  }

  method(name) {
    const index = this.methods.indexOf(name);
    if (index >= 0) return new this.constructor(this.#loaded, index);
    throw new InputError(
      `there is no method ${describe(name)}; the model has ${this.methods.join(", ")}`,
    );
  }

  reset() {
    this.#instance.reset();
  }

  seed(seed) {
    const isInteger = typeof seed === "bigint" || Number.isSafeInteger(seed);
    if (!isInteger || seed < 0 || seed >= 2n ** 64n) {
      throw new InputError(`seed must be an integer from 0 to 2**64 - 1, got ${describe(seed)}`);
    }
    this.#instance.seed(BigInt(seed));
  }

  dispose() {
    dropped.unregister(this.#loaded);
    this.#loaded.instance?.stop();
    this.#loaded.instance = undefined;
  }

  get #instance() {
    const { instance } = this.#loaded;
    if (instance && !instance.hasCrashed) return instance;
    throw new RunError(`the model has ${instance ? "crashed" : "been disposed of"}. Load it again`);
  }
}

if (Symbol.dispose) Model.prototype[Symbol.dispose] = Model.prototype.dispose;
