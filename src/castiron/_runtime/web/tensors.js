// Between the tensors that users give and get, and the arrays that ports store.
import { InputError, describe } from "./errors.js";

export const STORAGE = {
  float32: Float32Array,
  float64: Float64Array,
  float16: Uint16Array,
  bfloat16: Uint16Array,
  int64: BigInt64Array,
  int32: Int32Array,
  int16: Int16Array,
  int8: Int8Array,
  uint8: Uint8Array,
  bool: Uint8Array,
};

const float = new Float32Array(1);
const word = new Uint32Array(float.buffer);
const bitsOf = (value) => ((float[0] = value), word[0]);

// Not every engine has arrays of halves, so users see them as float32, which holds each exactly.
const HALVES = {
  float16: {
    narrow(value) {
      const sign = (bitsOf(value) >>> 16) & 0x8000;
      const size = Math.abs(value);
      if (!(size < 65520)) return Number.isNaN(value) ? 0x7e00 : sign | 0x7c00;
      const exponent = Math.max((bitsOf(size) >>> 23) - 127, -14);
      const steps = size * 2 ** (10 - exponent) + 2 ** 52 - 2 ** 52; // which rounds ties to even
      return sign | (((exponent + 14) << 10) + steps);
    },
    widen(bits) {
      const [exponent, fraction] = [(bits >> 10) & 31, bits & 1023];
      const sign = bits >> 15 ? -1 : 1;
      if (exponent === 31) return fraction ? NaN : sign * Infinity;
      return sign * (exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24);
    },
  },
  bfloat16: {
    narrow(value) {
      const bits = bitsOf(value);
      return Number.isNaN(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >>> 16) & 1)) >>> 16;
    },
    widen: (bits) => ((word[0] = bits << 16), float[0]),
  },
};

const ALSO_TAKEN = { uint8: "Uint8ClampedArray", float16: "Float16Array" };

const arrayType = (dtype) => (dtype in HALVES ? Float32Array : STORAGE[dtype]);

export const countOf = (shape) => shape.reduce((count, size) => count * size, 1);

const dataOf = (value) => value?.data ?? value;

/** `value` is `{data, shape}`, or just the data if its length tells the shape. */
export function toPort(value, port) {
  const isBare = Array.isArray(value) || ArrayBuffer.isView(value);
  const data = checkedData(dataOf(value), port);
  // Tensors of onnxruntime-web and transformers.js say `dims`.
  const shape = checkedShape(isBare ? undefined : (value.shape ?? value.dims), data.length, port);
  if (port.dtype === "bool") return { data: Uint8Array.from(data, Boolean), shape };
  const half = HALVES[port.dtype];
  return { data: half ? Uint16Array.from(data, half.narrow) : data, shape };
}

export function fromPort({ data, shape }, { dtype }) {
  const half = HALVES[dtype];
  return { data: half ? Float32Array.from(data, half.widen) : data, shape, dtype };
}

/** Leaves the caller's `value` as the model has left its port. */
export function writeBack(value, stored, port) {
  const [to, from] = [dataOf(value), fromPort(stored, port).data];
  if (to === from) return;
  from.forEach((element, i) => (to[i] = typeof to[i] === "number" ? Number(element) : element));
}

/** Each port gets a copy, so a write to `values[written]` would not show in another input. */
export function checkApart(values, ports, written) {
  const [ours, { name }] = [dataOf(values[written]), ports[written]];
  const other = values.findIndex((value, i) => i !== written && overlap(ours, dataOf(value)));
  if (other < 0) return;
  throw new InputError(
    `the model writes to input '${name}', so it must not share memory with input ` +
      `'${ports[other].name}'; pass a copy`,
  );
}

function overlap(a, b) {
  if (!a.length || !b.length) return false;
  if (!a.buffer || a.buffer !== b.buffer) return a === b;
  return a.byteOffset < b.byteOffset + b.byteLength && b.byteOffset < a.byteOffset + a.byteLength;
}

function checkedData(data, { name, dtype }) {
  const Type = arrayType(dtype);
  // By name, since an array may come from another frame or context.
  const kind = ArrayBuffer.isView(data) && (data[Symbol.toStringTag] ?? "");
  if (kind === Type.name || kind === ALSO_TAKEN[dtype]) return data;
  if (!Array.isArray(data)) {
    throw new InputError(
      `input '${name}' is ${dtype}, so its data needs a ${Type.name} or an array of numbers; ` +
        `got ${describe(data)}`,
    );
  }
  const wrong = data.findIndex((element) => !fits(element, dtype));
  if (wrong < 0) return Type.from(data, dtype === "int64" ? BigInt : Number);
  throw new InputError(
    `input '${name}' needs a flat array of numbers that fit ${dtype}; ` +
      `element ${wrong} is ${describe(data[wrong])}`,
  );
}

export function fits(element, dtype) {
  if (dtype === "bool") return [true, false, 0, 1].includes(element);
  if (dtype.includes("float")) return typeof element === "number";
  if (typeof element !== "bigint" && !Number.isSafeInteger(element)) return false;
  const wrap = dtype === "uint8" ? BigInt.asUintN : BigInt.asIntN;
  return wrap(8 * STORAGE[dtype].BYTES_PER_ELEMENT, BigInt(element)) === BigInt(element);
}

function checkedShape(given, length, { name, shape: dims }) {
  const refuse = (got) => {
    throw new InputError(`input '${name}' needs shape [${dims.map(spell).join(", ")}], got ${got}`);
  };
  const isAllowed = (shape) =>
    shape.length === dims.length &&
    shape.every((size, i) => Number.isInteger(size) && dims[i].min <= size && size <= dims[i].max);

  if (given === undefined) {
    const fixed = dims.filter((dim) => dim.min === dim.max);
    if (fixed.length < dims.length - 1) refuse("no shape. Give it as {data, shape}");
    const rest = length / countOf(fixed.map((dim) => dim.max));
    const shape = dims.map((dim) => (dim.min === dim.max ? dim.max : rest));
    return isAllowed(shape) && countOf(shape) === length ? shape : refuse(`${length} elements`);
  }
  if (!Array.isArray(given)) refuse(`${describe(given)} as its shape`);
  const shape = Array.from(given);
  if (!isAllowed(shape)) refuse(`[${shape.slice(0, 32).map(describe).join(", ")}]`);
  if (countOf(shape) === length) return shape;
  throw new InputError(
    `input '${name}' has shape [${shape.join(", ")}], so it needs ${countOf(shape)} elements; ` +
      `got ${length}`,
  );
}

function spell({ min, max, name }) {
  return min === max ? max : `${name && `${name}=`}${min}..${max}`;
}
