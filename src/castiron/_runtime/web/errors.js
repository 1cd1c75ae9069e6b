// The same three kinds of failure as in Python.

/** The model's files cannot be read, or cannot run here. */
export class LoadError extends Error {
  name = "LoadError";
}

/** A call's arguments are not what the model takes. */
export class InputError extends Error {
  name = "InputError";
}

/** A layer failed during a call. */
export class RunError extends Error {
  name = "RunError";
}

/** What a wrong value is, in a few words. */
export function describe(value) {
  if (typeof value === "string") return JSON.stringify(value.slice(0, 40));
  if (typeof value === "function") return "a function";
  if (typeof value !== "object" || value === null) return String(value);
  if (Array.isArray(value)) return `an array of ${value.length}`;
  return value[Symbol.toStringTag] ?? `an object with keys [${Object.keys(value).slice(0, 8)}]`;
}
