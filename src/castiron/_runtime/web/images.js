// Runs an image model on photographs, as castiron.vision does.
import { InputError, describe } from "./errors.js";
import { Model } from "./load.js";
import { preprocess } from "./preprocessing.js";

export class ImageModel extends Model {
  #description;

  constructor(loaded, index) {
    super(loaded, index);
    this.#description = loaded.description;
  }

  /** Where the model needs a larger batch, the image is repeated. */
  async preprocess(image) {
    const { data, shape } = preprocess(await pixelsOf(image), this.#description.preprocessing);
    const rows = Math.max(this.inputs[0].shape[0].min, 1);
    const batch = new Float32Array(rows * data.length);
    for (let row = 0; row < rows; row++) batch.set(data, row * data.length);
    return { data: batch, shape: [rows, ...shape], dtype: "float32" };
  }

  async classify(image, top = 5) {
    const { labels, methods } = this.#description;
    if (!labels?.path)
      throw new InputError("the model is not a classifier; use preprocess and run");
    if (!Number.isInteger(top) || top < 1) {
      throw new InputError(`top must be an integer of at least 1, got ${describe(top)}`);
    }
    const result = await this.run({ [methods[0].inputs[0].name]: await this.preprocess(image) });
    const { data, shape } = labels.path.reduce((holder, key) => holder[key], result);
    return probabilities(Array.from(data.subarray(0, shape[1])), labels.activation)
      .map((probability, index) => ({ label: labels.names[index], probability, index }))
      .sort((a, b) => b.probability - a.probability)
      .slice(0, top);
  }
}

function probabilities(scores, activation) {
  if (activation === "sigmoid") return scores.map((score) => 1 / (1 + Math.exp(-score)));
  if (activation !== "softmax") return scores;
  const best = scores.reduce((a, b) => Math.max(a, b));
  const powers = scores.map((score) => Math.exp(score - best));
  const total = powers.reduce((a, b) => a + b);
  return powers.map((power) => power / total);
}

/** Bytes in rows, with 3 or 4 for each pixel. A browser decodes anything else. */
async function pixelsOf(image) {
  if (ArrayBuffer.isView(image?.data)) {
    const { data, width, height } = image;
    const isSized = [width, height].every((size) => Number.isInteger(size) && size > 0);
    const isBytes = data[Symbol.toStringTag]?.startsWith("Uint8");
    if (isSized && isBytes && [3, 4].includes(data.length / (width * height))) return image;
  } else if (globalThis.createImageBitmap) {
    // Pillow, which the model was trained with, also leaves colour profiles alone.
    const bitmap = await createImageBitmap(image, { colorSpaceConversion: "none" }).catch(
      (cause) => {
        throw new InputError(`the browser cannot read this as an image: ${cause.message}`, {
          cause,
        });
      },
    );
    const { width, height } = bitmap;
    const context = new OffscreenCanvas(width, height).getContext("2d");
    context.drawImage(bitmap, 0, 0);
    bitmap.close();
    return context.getImageData(0, 0, width, height);
  }
  throw new InputError(
    `an image needs {data, width, height}, with 3 or 4 bytes for each pixel; got ${describe(image)}`,
  );
}
