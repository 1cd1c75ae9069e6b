// Between the nesting of a model's arguments and results, and its flat ports. A tree has one key:
// `tensor` or `scalar`, with a port's place; `fixed`; `array`, with trees; or `object`, with pairs
// of a key and a tree.
import { InputError, describe } from "./errors.js";
import { fits } from "./tensors.js";

/** The value for each input port. What was fixed at the export may be left out. */
export function flatten(method, given) {
  const values = [];

  function visit(tree, value, path) {
    const refuse = (wanted) => {
      const subject = path.length ? `input '${path.join(".")}'` : method.name;
      throw new InputError(`${subject} ${wanted}, got ${describe(value)}`);
    };
    if (value === undefined && path.length) {
      if (isFixed(tree)) return;
      throw new InputError(`${method.name} is missing the input '${path.join(".")}'`);
    }
    if ("tensor" in tree) {
      values[tree.tensor] = value;
    } else if ("scalar" in tree) {
      const { dtype } = method.inputs[tree.scalar];
      if (!fits(value, dtype)) refuse(`needs a number that fits ${dtype}`);
      values[tree.scalar] = [value];
    } else if ("fixed" in tree) {
      const isSame = value === tree.fixed || Object.is(value, tree.fixed);
      if (!isSame) refuse(`was fixed to ${describe(tree.fixed)} at the export`);
    } else if ("array" in tree) {
      const { length } = tree.array;
      if (!Array.isArray(value) || value.length > length) refuse(`needs an array of ${length}`);
      tree.array.forEach((child, i) => visit(child, value[i], [...path, i]));
    } else {
      const keys = tree.object.map(([key]) => key);
      const isObject = typeof value === "object" && value && !(Symbol.iterator in value);
      if (!isObject || Object.keys(value).some((key) => !keys.includes(key))) {
        refuse(`needs an object with keys [${keys}]`);
      }
      for (const [key, child] of tree.object) {
        visit(child, Object.hasOwn(value, key) ? value[key] : undefined, [...path, key]);
      }
    }
  }

  visit(method.parameters, given === undefined ? {} : given, []);
  return values;
}

function isFixed(tree) {
  const children = tree.array ?? tree.object?.map(([, child]) => child);
  return children ? children.every(isFixed) : "fixed" in tree;
}

export function unflatten(tree, outputs) {
  if ("tensor" in tree) return outputs[tree.tensor];
  if ("fixed" in tree) return tree.fixed;
  if ("scalar" in tree) {
    const { data, dtype } = outputs[tree.scalar];
    return dtype === "bool" ? Boolean(data[0]) : Number(data[0]);
  }
  if ("array" in tree) return tree.array.map((child) => unflatten(child, outputs));
  return Object.fromEntries(tree.object.map(([key, child]) => [key, unflatten(child, outputs)]));
}

/** Replaces an input in the caller's own object or array, as the model does in Python. */
export function assign(holder, keys, tensor) {
  keys.slice(0, -1).reduce((outer, key) => outer[key], holder)[keys.at(-1)] = tensor;
}
