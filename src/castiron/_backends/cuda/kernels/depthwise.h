// Convolution with one filter for each channel. A thread makes `width` neighbouring channels of
// `pixels` neighbouring outputs in a row.
//
// Channels are innermost in the input, and aligned to `width`. Weights are floats, [tap][channel].
#pragma once

#include "tile.h"
#include "window.h"

enum { MOST_PIXELS = 4, MOST_UNROLLED_TAPS = 7 };

typedef struct {
  window window;
  int channels;
  bool halves;
  int pixels, threads;
  epilogue_shape epilogue;
} depthwise;

typedef float depthwise_sums[MOST_PIXELS][MOST_WIDTH];

// The load is not conditional, so that the compiler can share it between taps.
INLINE void add_tap(const depthwise *d, depthwise_sums sums, const void *input, int64_t line, int x,
                    const float *weights) {
  const window_axis *along = &d->window.x;
  UNROLL for (int p = 0; p < d->pixels; p++) {
    const int place = x + p * along->stride;
    const bool is_read = within32(place, along->input);
    const int64_t at = line + (is_read ? place : 0) * along->pitch;
    UNROLL for (int i = 0; i < d->epilogue.width; i++) {
      float value = d->halves ? from_float16(((const uint16_t *)input)[at + i])
                              : ((const float *)input)[at + i];
      sums[p][i] += (is_read ? value : 0) * weights[i];
    }
  }
}

INLINE void add_line(const depthwise *d, depthwise_sums sums, const void *input, int64_t line,
                     int x, const float *weights) {
  const window_axis *along = &d->window.x;
  if (along->kernel > MOST_UNROLLED_TAPS) {
    ROLLED for (int k = 0; k < along->kernel; k++) {
      add_tap(d, sums, input, line, x + k * along->dilation, weights + k * d->channels);
    }
    return;
  }
  UNROLL for (int k = 0; k < along->kernel; k++) {
    add_tap(d, sums, input, line, x + k * along->dilation, weights + k * d->channels);
  }
}

INLINE void depthwise_block(const depthwise *d, int block, const void *input, const float *weights,
                            epilogue_function epilogue, const void *operands) {
  const window *w = &d->window;
  const int width = d->epilogue.width;
  int line = block * d->threads + thread_index();
  const int strip = next_digit(&line, d->channels / width);
  const int column = next_digit(&line, ceil_div32(w->x.output, d->pixels)) * d->pixels;
  if (line >= w->batch * w->z.output * w->y.output) return;

  const corner c = corner_of(w, line, column);
  const int64_t start = c.offset - c.x * w->x.pitch + strip * width;
  depthwise_sums sums = {0};
  for (int k = 0; k < w->z.kernel * w->y.kernel; k++) {
    const int z = k / w->y.kernel * w->z.dilation, y = k % w->y.kernel * w->y.dilation;
    if (!is_inside(&w->z, c.z + z) || !is_inside(&w->y, c.y + y)) continue;
    add_line(d, sums, input, start + z * w->z.pitch + y * w->y.pitch, c.x,
             weights + k * w->x.kernel * d->channels + strip * width);
  }
  UNROLL for (int p = 0; p < d->pixels; p++) {
    if (column + p < w->x.output)
      epilogue(operands, sums[p], line * w->x.output + column + p, strip);
  }
}
