// Asks the engine which instructions it has, and what they do.

const SIMD = 0xfd;
const splatBytes = (...signedLeb) => [0x41, ...signedLeb, SIMD, 0x0f];
const ONES = splatBytes(1);
const TOP_BITS = splatBytes(0x80, 1);
const RELAXED_MADD = [SIMD, 0x85, 2];
const RELAXED_DOT = [SIMD, 0x92, 2];
const FIRST_SHORT = [SIMD, 0x18, 0];

/** The first 16 bits of the vector that these instructions make, or undefined if one is unknown. */
function evaluate(...instructions) {
  const body = [0, ...instructions.flat(), ...FIRST_SHORT, 0x0b];
  const module = new Uint8Array([
    ...[0, 97, 115, 109, 1, 0, 0, 0],
    ...[1, 5, 1, 0x60, 0, 1, 0x7f], // a type, () => i32
    ...[3, 2, 1, 0], // a function of that type
    ...[7, 5, 1, 1, 102, 0, 0], // exported as "f"
    ...[10, body.length + 2, 1, body.length, ...body],
  ]);
  if (!globalThis.WebAssembly?.validate(module)) return undefined;
  return new WebAssembly.Instance(new WebAssembly.Module(module)).exports.f();
}

export const hasSimd = () => evaluate(ONES) !== undefined;

/** Code that multiplies bytes needs the second operand to be unsigned, as it is on x86. */
export function suitsRelaxedBuild({ hasRelaxedDots }) {
  if (evaluate(ONES, ONES, ONES, RELAXED_MADD) === undefined) return false;
  return !hasRelaxedDots || evaluate(ONES, TOP_BITS, RELAXED_DOT) === 2 * 128;
}
