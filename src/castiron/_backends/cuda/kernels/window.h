// How a filter slides over an input in up to three dimensions. Pitches count elements.
#pragma once

#include "maths.h"

typedef struct {
  int input;
  int64_t pitch;
  int output, kernel, stride, dilation, padding;
} window_axis;

typedef struct {
  int batch;
  int64_t batch_pitch;
  window_axis z, y, x;
} window;

// Where an output's first tap lies. That may be in the padding.
typedef struct {
  int64_t offset;
  int z, y, x;
} corner;

// Takes the last digit off a number in a mixed base.
INLINE int next_digit(int *number, int base) {
  int digit = remainder32(*number, base);
  *number = quotient32(*number, base);
  return digit;
}

// `line` counts rows of outputs, through all planes and images.
INLINE corner corner_of(const window *w, int line, int column) {
  int x = column * w->x.stride - w->x.padding;
  int y = next_digit(&line, w->y.output) * w->y.stride - w->y.padding;
  int z = next_digit(&line, w->z.output) * w->z.stride - w->z.padding;
  return (corner){line * w->batch_pitch + z * w->z.pitch + y * w->y.pitch + x * w->x.pitch, z, y,
                  x};
}

INLINE bool is_inside(const window_axis *a, int place) {
  int last = (a->output - 1) * a->stride + (a->kernel - 1) * a->dilation;
  return (a->padding == 0 && last < a->input) || within32(place, a->input);
}
