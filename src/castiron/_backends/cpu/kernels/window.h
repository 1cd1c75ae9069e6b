// What the convolution kernels share. Pitches count floats. A pixel is an output position,
// numbered in the order batch, depth, height, width.
#pragma once

#include "vector.h"

// How a kernel slides along one axis. Output i, tap k reads input
// i * stride + k * dilation - padding, which is zero where it falls outside the input.
typedef struct {
  int64_t input, pitch, output, kernel, stride, dilation, padding;
} axis;

typedef struct {
  int64_t batch, batch_pitch;
  axis z, y, x;
} window;

typedef struct {
  int64_t image, z, y, x;
} position;

enum { MOST_EPILOGUE_ROWS = 16, FLOATS_IN_LINE = 16 };

// Finishes and stores the accumulators of `count` consecutive pixels, each for `lanes` consecutive
// channels. It is generated for each layer: bias, activation and residual happen here, before the
// only store. `count` must be a constant at the call. Without `sums`, it only starts to fetch the
// lines that it will touch.
typedef void epilogue_fn(const void *operands, const vec sums[], int count, int64_t group,
                         int64_t first_pixel, int64_t channel, int64_t lanes);

INLINE void prefetch_for(epilogue_fn epilogue, const void *operands, int count, int64_t group,
                         int64_t first_pixel, int64_t channel, int vectors) {
  UNROLL for (int more = 0; more < vectors * LANES; more += FLOATS_IN_LINE) {
    epilogue(operands, 0, count, group, first_pixel, channel + more, LANES);
  }
}

INLINE int64_t pixel_count(const window *w) {
  return w->batch * w->z.output * w->y.output * w->x.output;
}

INLINE position locate(const window *w, int64_t pixel) {
  uint64_t row = (uint64_t)pixel / (uint64_t)w->x.output, slice = row / (uint64_t)w->y.output;
  uint64_t image = w->batch == 1 ? 0 : slice / (uint64_t)w->z.output;
  return (position){.image = (int64_t)image,
                    .z = w->z.output == 1 ? 0 : (int64_t)slice - (int64_t)image * w->z.output,
                    .y = (int64_t)row - (int64_t)slice * w->y.output,
                    .x = pixel - (int64_t)row * w->x.output};
}

INLINE int64_t tap(const axis *a, int64_t output, int64_t k) {
  return output * a->stride + k * a->dilation - a->padding;
}

// Whether outputs `first` to `last` read no padding. The first test of each pair is constant.
INLINE bool is_interior(const axis *a, int64_t first, int64_t last) {
  return (a->padding <= 0 || tap(a, first, 0) >= 0) &&
         (tap(a, a->output - 1, a->kernel - 1) < a->input ||
          tap(a, last, a->kernel - 1) < a->input);
}

INLINE bool is_inside(const axis *a, int64_t output, int64_t k) {
  return is_interior(a, 0, a->output - 1) || within(tap(a, output, k), a->input);
}

INLINE bool reads_no_padding(const window *w) {
  return is_interior(&w->z, 0, w->z.output - 1) && is_interior(&w->y, 0, w->y.output - 1) &&
         is_interior(&w->x, 0, w->x.output - 1);
}
