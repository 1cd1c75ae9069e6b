// What differs between a browser and node: places, files and workers.
import { LoadError } from "./errors.js";

// A renderer of Electron's has both, and its workers are the browser's.
const isNode = Boolean(globalThis.process?.versions?.node) && !globalThis.location;
const fromNode = (name) => import(/* webpackIgnore: true */ /* @vite-ignore */ `node:${name}`);

/** Only an isolated page may hand its memory to a worker. */
export const hasThreads = isNode || globalThis.crossOriginIsolated === true;

/** A page's main thread may not wait on an atomic. */
export const maySleep = isNode || "DedicatedWorkerGlobalScope" in globalThis;

export async function logicalCores() {
  if (!isNode) return globalThis.navigator?.hardwareConcurrency ?? 1;
  const os = await fromNode("os");
  return os.availableParallelism?.() ?? os.cpus().length;
}

/** A relative place starts from the page or, in node, from the current folder. */
export async function toUrl(place) {
  if (!isNode) return new URL(place, globalThis.document?.baseURI ?? globalThis.location?.href);
  if (place instanceof URL || /^(https?|file|data|blob):/i.test(place)) return new URL(place);
  return (await fromNode("url")).pathToFileURL(place);
}

const isFile = (url) => isNode && url.protocol === "file:";

async function download(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return response;
}

/** Yields a file's bytes in pieces, so that large weights are never in memory twice. */
export async function* read(url) {
  try {
    if (isFile(url)) {
      return yield* (await fromNode("fs")).createReadStream(url, { highWaterMark: 1 << 20 });
    }
    const reader = (await download(url)).body.getReader();
    try {
      for (let piece; !(piece = await reader.read()).done;) yield piece.value;
    } finally {
      reader.cancel().catch(() => {});
    }
  } catch (cause) {
    throw new LoadError(`${url}: cannot read the weights: ${cause.message}`, { cause });
  }
}

export async function compile(url) {
  try {
    if (isFile(url)) return await WebAssembly.compile((await fromNode("fs")).readFileSync(url));
    const response = await download(url);
    // Browsers keep the optimised code only of a module that was streamed.
    return response.headers.get("Content-Type") === "application/wasm"
      ? await WebAssembly.compileStreaming(response)
      : await WebAssembly.compile(await response.arrayBuffer());
  } catch (cause) {
    throw new LoadError(`${url}: cannot load the WebAssembly: ${cause.message}`, { cause });
  }
}

/** Resolves once the worker is about to serve. It never keeps a process alive. */
export async function startWorker(message) {
  const NodeWorker = isNode && (await fromNode("worker_threads")).Worker;
  return new Promise((resolve, reject) => {
    if (NodeWorker) {
      // Some of the process's own flags, which NODE_OPTIONS may hold too, are refused in a worker.
      const options = { workerData: message, execArgv: [], env: {} };
      const worker = new NodeWorker(new URL("./worker.js", import.meta.url), options);
      worker.on("error", reject).on("exit", reject);
      worker.once("message", (isReady) => (isReady ? resolve(worker.unref()) : reject()));
    } else {
      const worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
      worker.onerror = reject;
      worker.onmessage = ({ data: isReady }) => (isReady ? resolve() : reject());
      worker.postMessage(message);
    }
  });
}

/** In a worker: the message that it was started with, and how to answer and to end. */
export async function joinParent() {
  if (isNode) {
    const { workerData, parentPort } = await fromNode("worker_threads");
    return { message: workerData, answer: (value) => parentPort.postMessage(value), end() {} };
  }
  const { data } = await new Promise((resolve) => (self.onmessage = self.onmessageerror = resolve));
  return { message: data, answer: (value) => self.postMessage(value), end: () => self.close() };
}
