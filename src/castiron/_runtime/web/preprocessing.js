// Resizes, crops and normalises an image, as castiron.vision's Preprocessing does with Pillow. A
// canvas would resize it with a filter of the browser's choice.
import { InputError } from "./errors.js";

const MOST_PIXELS = 2 ** 27; // of a resized image

/** As in Python, a half goes to the even side. */
const round = (x) => (x % 1 === 0.5 ? 2 * Math.round(x / 2) : Math.round(x));

const keepingRatio = (choose) => (image, box) => {
  const ratio = choose(image[0] / box[0], image[1] / box[1]);
  return image.map((side) => round(side / ratio));
};

// Each gives the new height and width, from the image's and the record's.
const RESIZES = {
  stretch: (_, size) => size,
  cover: keepingRatio(Math.min),
  fit: keepingRatio(Math.max),
  shortest_edge(image, [edge, limit]) {
    const [short, long] = [Math.min(...image), Math.max(...image)];
    const wanted = limit && (long / short) * edge > limit ? (limit * short) / long : edge;
    if (round(wanted) === short) return image;
    const sides = [round(wanted), Math.trunc((wanted * long) / short)];
    return image[0] <= image[1] ? sides : sides.reverse();
  },
};

const sinc = (x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);
const cubic = (a) => (x) =>
  x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * a;

// How far each filter reaches, and its weight at a distance within that.
const FILTERS = {
  nearest: [0.5, () => 1],
  box: [0.5, () => 1],
  bilinear: [1, (x) => 1 - x],
  hamming: [1, (x) => sinc(x) * (0.54 + 0.46 * Math.cos(Math.PI * x))],
  bicubic: [2, cubic(-0.5)],
  lanczos: [3, (x) => sinc(x) * sinc(x / 3)],
};

/** Returns `{data, shape}`, as [channels, height, width]. */
export function preprocess(image, settings) {
  const { resize, size, crop, fill, channels, mean, std } = settings;
  const resized = RESIZES[resize]([image.height, image.width], size);
  if (!(resized[0] * resized[1] > 0 && resized[0] * resized[1] <= MOST_PIXELS)) {
    throw new InputError(
      `an image ${image.width} wide and ${image.height} high is too thin for this model`,
    );
  }
  const [height, width] = crop ?? resized;
  const rows = windows(image.height, resized[0], height, settings);
  const columns = windows(image.width, resized[1], width, settings);
  const data = new Float32Array(channels.length * height * width);
  [...channels].forEach((channel, c) => {
    const across = resampled(plane(image, channel), image.height, columns);
    const levels = resampled(across, width, rows);
    const [padding] = plane({ data: fill, width: 1, height: 1 }, channel);
    levels.forEach((level, i) => {
      const isInside = rows[Math.floor(i / width)] && columns[i % width];
      data[c * levels.length + i] = ((isInside ? level : padding) / 255 - mean[c]) / std[c];
    });
  });
  return { data, shape: [channels.length, height, width] };
}

/** One of R, G, B and L. What is transparent becomes white. */
function plane({ data, width, height }, channel) {
  const levels = new Uint8ClampedArray(width * height);
  const [step, offset] = [data.length / levels.length, "RGB".indexOf(channel)];
  for (let i = 0, at = 0; i < levels.length; i++, at += step) {
    const level =
      offset < 0
        ? 0.299 * data[at] + 0.587 * data[at + 1] + 0.114 * data[at + 2]
        : data[at + offset];
    levels[i] = step === 4 ? 255 - ((255 - level) * data[at + 3]) / 255 : level;
  }
  return levels;
}

/** For each place that the crop keeps along an axis: its inputs and weights, or null in padding. */
function windows(before, after, kept, { interpolation, antialias, crop_rounding }) {
  const half = (after - kept) / 2;
  const start = crop_rounding === "even" && half > 0 ? round(half) : Math.trunc(half);
  const scale = before / after;
  const widening = antialias && interpolation !== "nearest" ? Math.max(scale, 1) : 1;
  const [reach, filter] = FILTERS[interpolation];
  return Array.from({ length: kept }, (_, i) => {
    if (start + i < 0 || start + i >= after) return null;
    const centre = (start + i + 0.5) * scale;
    const first = Math.max(Math.trunc(centre - reach * widening + 0.5), 0);
    const end = Math.min(Math.trunc(centre + reach * widening + 0.5), before);
    const weights = Float64Array.from({ length: end - first }, (_, k) => {
      return filter(Math.abs(first + k + 0.5 - centre) / widening);
    });
    const total = weights.reduce((a, b) => a + b);
    return { first, weights: weights.map((weight) => weight / total) };
  });
}

/** Resamples each line, and transposes. Like Pillow, it rounds to bytes after each axis. */
function resampled(levels, lines, along) {
  const [result, length] = [new Uint8ClampedArray(along.length * lines), levels.length / lines];
  for (let line = 0; line < lines; line++) {
    for (let i = 0; i < along.length; i++) {
      if (!along[i]) continue;
      const { first, weights } = along[i];
      let sum = 0.5;
      for (let k = 0; k < weights.length; k++)
        sum += weights[k] * levels[line * length + first + k];
      result[i * lines + line] = Math.floor(sum);
    }
  }
  return result;
}
