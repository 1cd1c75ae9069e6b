// Convolution with one filter for each channel. The input's channels are contiguous, and the
// weights are [channels / LANES][tap][LANES], filled up with zeros.
// Integers are multiplied as floats, which is exact while a sum stays below 2^24.
#pragma once

#include "small_types.h"
#include "window.h"

enum { MOST_COLUMNS = 16, MOST_UNROLLED_TAPS = 9 };

typedef struct {
  window window;
  int64_t channels;
  int input_bytes;  // 4 for float, 2 for int16 and 1 for uint8; pitches count those
  int zero_point;
  int columns;           // outputs along a row that share their loads
  bool padding_at_ends;  // whether only a row's first and last strip can read padding

  // A task is a block of output rows times a block of channels.
  int64_t block_rows, block_channels;
  bool prefetches_input, prefetches_output;  // where they exceed L2
  int64_t ring_rows;                         // if not 0, the input is a ring of this many rows
} depthwise;

// One output row, and the input lines under its window that are not padding.
typedef struct {
  const char *const *lines;
  const float *const *taps;
  int64_t line_count;
  const void *operands;
  int64_t first_pixel, first_channel, last_channel;
} depthwise_row;

INLINE vec depthwise_input(const depthwise *d, const char *line, int64_t place, int64_t lanes) {
  const void *from = line + place * d->window.x.pitch * d->input_bytes;
  if (d->input_bytes == 4) return load_lanes(from, lanes);
  vec whole = d->input_bytes == 2 ? load_int16(from, 1, lanes) : load_uint8(from, 1, lanes);
  return whole - (float)d->zero_point;
}

// Each input is loaded once, and meets every tap that needs it while the taps sit in registers.
INLINE void depthwise_line(const depthwise *d, vec sums[], const char *line, const float *taps,
                           int64_t column, bool checked, int64_t lanes) {
  const axis *x = &d->window.x;
  int span = (int)((d->columns - 1) * x->stride + (x->kernel - 1) * x->dilation + 1);
  UNROLL for (int i = 0; i < span; i++) {
    int64_t place = tap(x, column, 0) + i;
    if (checked && !within(place, x->input)) continue;
    vec input = depthwise_input(d, line, place, lanes);
    UNROLL for (int out = 0; out < d->columns; out++) {
      int64_t offset = i - out * x->stride, kx = offset / x->dilation;
      if (offset >= 0 && offset % x->dilation == 0 && kx < x->kernel) {
        sums[out] += input * load(taps + kx * LANES);
      }
    }
  }
}

// For taps too far apart to share inputs, or too many to unroll.
INLINE void depthwise_line_by_taps(const depthwise *d, vec sums[], const char *line,
                                   const float *taps, int64_t column, bool checked, int64_t lanes) {
  const axis *x = &d->window.x;
  ROLLED for (int64_t kx = 0; kx < x->kernel; kx++) {
    vec weight = load(taps + kx * LANES);
    UNROLL for (int out = 0; out < d->columns; out++) {
      int64_t place = tap(x, column + out, kx);
      if (checked && !within(place, x->input)) continue;
      sums[out] += depthwise_input(d, line, place, lanes) * weight;
    }
  }
}

INLINE void depthwise_vector(const depthwise *d, const depthwise_row *r, int64_t column,
                             bool checked, int64_t channel, int64_t lanes, epilogue_fn epilogue) {
  const window *w = &d->window;
  int64_t filter = channel * w->z.kernel * w->y.kernel * w->x.kernel;
  vec sums[MOST_COLUMNS];
  UNROLL for (int out = 0; out < d->columns; out++) { sums[out] = splat(0); }
  ROLLED for (int64_t i = 0; i < r->line_count; i++) {
    const char *line = r->lines[i] + channel * d->input_bytes;
    const float *taps = r->taps[i] + filter;
    if (w->x.dilation * w->x.stride <= 4 && w->x.stride <= 2 && w->x.kernel <= MOST_UNROLLED_TAPS) {
      depthwise_line(d, sums, line, taps, column, checked, lanes);
    } else {
      depthwise_line_by_taps(d, sums, line, taps, column, checked, lanes);
    }
  }
  if (!checked || w->x.output % d->columns == 0) {
    epilogue(r->operands, sums, d->columns, 0, r->first_pixel + column, channel, lanes);
    return;
  }
  UNROLL for (int out = 0; out < d->columns; out++) {
    if (column + out >= w->x.output) continue;
    epilogue(r->operands, &sums[out], 1, 0, r->first_pixel + column + out, channel, lanes);
  }
}

// Starts to fetch what the strip below this one will read anew.
INLINE void prefetch_below(const depthwise *d, const depthwise_row *r, int64_t column,
                           int64_t channel) {
  const axis *x = &d->window.x, *y = &d->window.y;
  uintptr_t last = (uintptr_t)r->lines[r->line_count - 1];
  for (int64_t line = 1; line <= y->stride; line++) {
    UNROLL for (int i = 0; i < d->columns * x->stride; i++) {
      int64_t place = line * y->pitch + (column * x->stride + i) * x->pitch + channel;
      __builtin_prefetch((const void *)(last + (uintptr_t)(place * d->input_bytes)), 0, 2);
    }
  }
}

INLINE void depthwise_strip(const depthwise *d, const depthwise_row *r, int64_t column,
                            bool checked, epilogue_fn epilogue) {
  int64_t channel = r->first_channel, spare = d->channels % LANES;
  ROLLED for (; channel + LANES <= r->last_channel; channel += LANES) {
    if (d->prefetches_input && !d->ring_rows && r->line_count &&
        channel * d->input_bytes % 64 == 0) {
      prefetch_below(d, r, column, channel);
    }
    if (d->prefetches_output && channel % FLOATS_IN_LINE == 0) {
      prefetch_for(epilogue, r->operands, d->columns, 0, r->first_pixel + column + d->columns,
                   channel, 1);
    }
    depthwise_vector(d, r, column, checked, channel, LANES, epilogue);
  }
  if (spare && channel < r->last_channel) {
    depthwise_vector(d, r, column, checked, channel, spare, epilogue);
  }
}

// With a static width, the checks in the first and last strip fold away.
INLINE void depthwise_whole_row(const depthwise *d, const depthwise_row *r, epilogue_fn epilogue) {
  const axis *x = &d->window.x;
  int64_t last = (x->output - 1) / d->columns * d->columns;
  if (last > 0) depthwise_strip(d, r, 0, true, epilogue);
  ROLLED for (int64_t column = d->columns; column < last; column += d->columns) {
    if (d->padding_at_ends || is_interior(x, column, column + d->columns - 1)) {
      depthwise_strip(d, r, column, false, epilogue);
    } else {
      depthwise_strip(d, r, column, true, epilogue);
    }
  }
  depthwise_strip(d, r, last, true, epilogue);
}

INLINE int64_t depthwise_find_lines(const depthwise *d, const char *x, const float *weights,
                                    position at, const char **lines, const float **taps) {
  const window *w = &d->window;
  int64_t count = 0;
  ROLLED for (int64_t kz = 0; kz < w->z.kernel; kz++) {
    ROLLED for (int64_t ky = 0; ky < w->y.kernel; ky++) {
      if (!is_inside(&w->z, at.z, kz) || !is_inside(&w->y, at.y, ky)) continue;
      int64_t y = tap(&w->y, at.y, ky);
      int64_t line = d->ring_rows ? (at.image * w->y.input + y) % d->ring_rows * w->y.pitch
                                  : at.image * w->batch_pitch + tap(&w->z, at.z, kz) * w->z.pitch +
                                        y * w->y.pitch;
      lines[count] = x + line * d->input_bytes;
      taps[count++] = weights + (kz * w->y.kernel + ky) * w->x.kernel * LANES;
    }
  }
  return count;
}

INLINE void depthwise_task(const depthwise *d, const void *x, const float *weights, int64_t task,
                           epilogue_fn epilogue, const void *operands) {
  const window *w = &d->window;
  int64_t channel_blocks = ceil_div(d->channels, d->block_channels);
  int64_t row = task / channel_blocks * d->block_rows;
  int64_t end = min(row + d->block_rows, w->batch * w->z.output * w->y.output);
  int64_t channel = task % channel_blocks * d->block_channels;
  const char *lines[MOST_DEPTHWISE_LINES];
  const float *taps[MOST_DEPTHWISE_LINES];
  ROLLED for (; row < end; row++) {
    int64_t pixel = row * w->x.output;
    int64_t count = depthwise_find_lines(d, x, weights, locate(w, pixel), lines, taps);
    depthwise_row r = {lines,
                       taps,
                       count,
                       operands,
                       pixel,
                       channel,
                       min(channel + d->block_channels, d->channels)};
    depthwise_whole_row(d, &r, epilogue);
  }
}
