// A loaded model: its memory, weights and threads. It takes and returns flat ports, each as
// `{data, shape}` in the typed array that stores its dtype.
import { InputError, LoadError, RunError } from "./errors.js";
import { hasSimd } from "./features.js";
import * as host from "./host.js";
import { STORAGE, countOf } from "./tensors.js";

const ALIGNMENT = 64;
const PAGE_BYTES = 1 << 16;
const MOST_BYTES = 2 ** 32 - PAGE_BYTES;
const INPUT_FAULT = 1 << 30; // as in call.h
const COPY_AGAIN = "Copy all of the export's files again, and clear any cache that holds old ones";

const nameOf = (source) => (source instanceof URL ? source.href : "the weights file");

export class Instance {
  threads = 1;
  hasCrashed = false;
  #description;
  #memory;
  #exports;
  #places;

  /** `weights` is a URL or bytes. */
  static async load(description, code, weights, threads) {
    if (!hasSimd()) throw new LoadError("this JavaScript engine has no WebAssembly SIMD");
    const instance = new Instance(description, threads);
    const [module] = await Promise.all([host.compile(code), instance.#readWeights(weights)]);
    const [id] = WebAssembly.Module.customSections(module, "castiron");
    if (!id || new TextDecoder().decode(id) !== description.id) {
      throw new LoadError(`${code} is not from the same export as model.js. ${COPY_AGAIN}`);
    }
    await instance.#instantiate(module);
    instance.#checkWeights(weights);
    instance.reset();
    await instance.#startThreads(module, threads);
    const { packer } = description;
    if (packer) instance.#exports.run(packer.firstStep, packer.stepCount);
    return instance;
  }

  constructor(description, threads) {
    const { layout } = description;
    let end = layout.moduleBytes;
    const take = (bytes) => {
      const start = end;
      end += Math.ceil(bytes / ALIGNMENT) * ALIGNMENT;
      return start;
    };
    this.#description = description;
    this.#places = {
      stacks: take(threads * layout.stackBytes),
      weights: take(layout.fileBytes),
      packed: take(layout.packedBytes),
      state: take(layout.stateBytes),
      addresses: take(4 * layout.portCount),
      sizes: take(8 * layout.sizeCount),
      ports: take(layout.portBytes),
      arena: take(layout.arenaBytes),
      scratch: take(threads * layout.scratchBytes),
    };
    const pages = Math.ceil(end / PAGE_BYTES);
    try {
      if (end > MOST_BYTES) throw new Error("WebAssembly has 4 GiB. Use fewer threads");
      this.#memory = new WebAssembly.Memory({ initial: pages, maximum: pages, shared: true });
    } catch (cause) {
      const needed = `the model needs ${Math.ceil(end / 2 ** 20)} MiB of memory`;
      throw new LoadError(`${needed}: ${cause.message}`, { cause });
    }
  }

  /** Inputs that the model changes in place are changed. */
  run(index, inputs) {
    const method = this.#description.methods[index];
    const ports = [...method.inputs, ...method.outputs];
    const addresses = this.#view(Uint32Array, this.#places.addresses, ports.length);
    addresses.set(ports.map((port) => this.#places.ports + port.offset));
    const shapes = ports.map((port, i) => inputs[i]?.shape ?? port.shape.map((dim) => dim.max));
    const sizes = this.#view(BigInt64Array, this.#places.sizes, this.#description.layout.sizeCount);
    sizes.fill(0n).set(shapes.flat().map(BigInt));
    const dataOf = (i, shape) => this.#view(STORAGE[ports[i].dtype], addresses[i], countOf(shape));

    inputs.forEach(({ data, shape }, i) => dataOf(i, shape).set(data));
    this.#runSteps(method, inputs);
    inputs.forEach(({ data, shape }, i) => ports[i].written && data.set(dataOf(i, shape)));

    let slot = 0;
    const found = shapes.map((bounds) => bounds.map(() => Number(sizes[slot++])));
    return found.slice(inputs.length).map((shape, i) => {
      return { data: dataOf(inputs.length + i, shape).slice(), shape };
    });
  }

  /** The file ends with the initial state, less the zeros at its end. */
  reset() {
    const { weightBytes, fileBytes, stateBytes } = this.#description.layout;
    const { weights, state } = this.#places;
    const initial = this.#view(Uint8Array, weights + weightBytes, fileBytes - weightBytes);
    this.#view(Uint8Array, state, stateBytes).fill(0, initial.length).set(initial);
  }

  seed(seed) {
    const offset = this.#description.seedOffset;
    if (offset === null) return;
    this.#view(BigUint64Array, this.#places.state + offset, 2).set([seed, 0n]); // no calls so far
  }

  /** Ends the workers. */
  stop() {
    this.#exports.stop();
  }

  #view(Type, address, count) {
    return new Type(this.#memory.buffer, address, count);
  }

  async #readWeights(source) {
    const room = this.#view(Uint8Array, this.#places.weights, this.#description.layout.fileBytes);
    let size = 0;
    for await (const piece of source instanceof URL ? host.read(source) : [source]) {
      if ((size += piece.length) > room.length) break;
      room.set(piece, size - piece.length);
    }
    if (size === room.length) return;
    const problem =
      size < room.length
        ? `has ${size} bytes of the ${room.length} that the model needs, so it is cut short or`
        : `has more than the ${room.length} bytes that the model needs, so it is`;
    throw new LoadError(`${nameOf(source)} ${problem} from another export. ${COPY_AGAIN}`);
  }

  #checkWeights(source) {
    const { checksum, layout } = this.#description;
    const found = this.#exports.checksum(this.#places.weights, layout.fileBytes);
    if (BigInt.asUintN(64, found) === BigInt(checksum)) return;
    throw new LoadError(`${nameOf(source)} is damaged, or from another export. ${COPY_AGAIN}`);
  }

  #stackTop(thread) {
    return this.#places.stacks + (thread + 1) * this.#description.layout.stackBytes;
  }

  async #instantiate(module) {
    const { exports } = await WebAssembly.instantiate(module, { env: { memory: this.#memory } });
    exports.__stack_pointer.value = this.#stackTop(0);
    this.#exports = exports;
  }

  /** The share of a worker that fails to start falls to the others. */
  async #startThreads(module, threads) {
    const { addresses, sizes, weights, packed, state, arena, scratch } = this.#places;
    const places = [addresses, sizes, weights, packed, state, arena, scratch];
    this.#exports.prepare(threads, host.maySleep, ...places, this.#description.layout.scratchBytes);
    const starting = Array.from({ length: threads - 1 }, (_, i) => {
      const index = i + 1;
      const stackTop = this.#stackTop(index);
      return host.startWorker({ module, memory: this.#memory, index, stackTop });
    });
    const started = (await Promise.allSettled(starting)).filter((x) => x.status === "fulfilled");
    this.threads = 1 + started.length;
  }

  #runSteps(method, inputs) {
    let fault, cause;
    try {
      fault = this.#exports.run(method.firstStep, method.layers.length);
      if (!fault) return;
    } catch (error) {
      // Workers may still be in the step, so the memory cannot serve another call.
      this.stop();
      this.hasCrashed = true;
      cause = error;
    }
    const step = this.#exports.last_step() - method.firstStep;
    const reason = cause?.message ?? method.faults[(fault % INPUT_FAULT) - 1];
    if (cause) throw new RunError(`${method.layers[step]}: the code crashed: ${reason}`, { cause });
    if (step === 0) {
      const given = inputs.map(
        ({ shape }, i) => `'${method.inputs[i].name}' [${shape.join(", ")}]`,
      );
      throw new InputError(`${reason}; got ${given.join(", ")}`);
    }
    throw new (fault > INPUT_FAULT ? InputError : RunError)(`${method.layers[step]}: ${reason}`);
  }
}
