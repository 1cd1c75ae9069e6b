// The on-the-fly filter transform. Where few patches would share many weights, those are stored as
// they are: [group][panel][depth tap][channel][tap] rows of `vectors * LANES` floats.
#pragma once

#include "winograd_patches.h"
#include "winograd_transforms.h"

// The taps of this many channels stay in L1 while every patch meets them.
enum { HELD_CHANNELS = 32 };

// Of one channel in a panel.
INLINE int64_t tap_floats(const winograd *c) {
  return c->window.y.kernel * c->window.x.kernel * c->vectors * LANES;
}

// At 0 and at infinity, which are the ends, a polynomial is one of its coefficients.
INLINE bool is_end_row(const winograd *c, int64_t i) { return i == 0 || i == c->points - 1; }

// Transforms one vector of one channel's taps, for the i-th row of points.
INLINE void transform_filter_vector(const winograd *c, vec weights[], const float *taps, int64_t i,
                                    bool is_end) {
  int down = (int)c->window.y.kernel, across = (int)c->window.x.kernel, lines = is_end ? 1 : down;
  int64_t width = c->vectors * LANES;
  float at = point_of_pair(c->points, (i - 1) / 2) * (i % 2 ? 1 : -1);
  if (is_end && i > 0) taps += (down - 1) * across * width;
  vec column[MOST_POINTS], row[MOST_POINTS];
  UNROLL for (int kx = 0; kx < across; kx++) {
    UNROLL for (int ky = 0; ky < lines; ky++) {
      column[ky] = load(taps + (ky * across + kx) * width);
    }
    row[kx] = polynomial(column, 0, 1, lines, at);
  }
  filter_transform(c->points, across, weights, row);
}

// What the weights of a point still lack after `transform_filter_vector`.
INLINE float missing_scale(const winograd *c, int64_t i, int64_t j) {
  return 1 / lagrange_denominator(c->points, i) * (1 / lagrange_denominator(c->points, j));
}

// Between two points' weights. One more row keeps those just transformed out of each other's sets.
INLINE int64_t weight_pitch(const winograd *c) {
  return (ring_depth(c) * c->channels + (c->transforms_filters ? 1 : 0)) * c->vectors * LANES;
}

// Transforms a whole panel for the i-th row of points, into scratch.
INLINE void transform_filter_row(const winograd *c, const float *taps, float *to, int64_t i,
                                 bool is_end) {
  ROLLED for (int64_t channel = 0; channel < c->window.z.kernel * c->channels; channel++) {
    UNROLL for (int n = 0; n < c->vectors; n++, to += LANES) {
      vec weights[MOST_POINTS];
      transform_filter_vector(c, weights, taps + channel * tap_floats(c) + n * LANES, i, is_end);
      UNROLL for (int j = 0; j < c->points; j++) { store(to + j * weight_pitch(c), weights[j]); }
    }
  }
}

// Some channels at one depth tap.
typedef struct {
  const float *taps, *inputs;
  int64_t count;
} held_channels;

// Adds their products for the i-th row of points, and for `rows` patches from `patch` on.
INLINE void multiply_held_row(const winograd *c, winograd_block *b, held_channels held, int rows,
                              int64_t patch, int64_t i, bool is_end) {
  const float *inputs = held.inputs + i * c->points * c->point_pitch + patch * c->patch_pitch;
  vec sums[MOST_POINTS][MOST_ROWS], weights[MOST_POINTS];
  UNROLL for (int j = 0; j < c->points; j++) {
    UNROLL for (int m = 0; m < rows; m++) { sums[j][m] = splat(0); }
  }
  ROLLED for (int64_t k = 0; k < held.count; k++, inputs = unindexed(inputs + 1)) {
    UNROLL for (int request = 0; request < c->prefetch_count; request++) { fetch_next(&b->ahead); }
    transform_filter_vector(c, weights, held.taps + k * tap_floats(c), i, is_end);
    UNROLL for (int j = 0; j < c->points; j++) {
      UNROLL for (int m = 0; m < rows; m++) {
        sums[j][m] += weights[j] * splat(inputs[j * c->point_pitch + m * c->patch_pitch]);
      }
    }
  }
  UNROLL for (int j = 0; j < c->points; j++) {
    UNROLL for (int m = 0; m < rows; m++) {
      float *to = b->products + (patch + m) * c->products_pitch + (i * c->points + j) * LANES;
      store(to, sums[j][m] * missing_scale(c, i, j) + load(to));
    }
  }
}

// Takes patches from `patch` on in tiles of `rows`, unless that is 0. Returns the next.
INLINE int64_t multiply_held(const winograd *c, winograd_block *b, held_channels held, int rows,
                             int64_t patch) {
  ROLLED for (; rows && patch + rows <= b->patches; patch += rows) {
    ROLLED for (int64_t i = 0; i < c->points; i++) {
      if (is_end_row(c, i)) {
        multiply_held_row(c, b, held, rows, patch, i, true);
      } else {
        multiply_held_row(c, b, held, rows, patch, i, false);
      }
    }
  }
  return patch;
}

// A panel's products, from weights that never leave the registers. It is one vector wide.
INLINE void multiply_in_registers(const winograd *c, winograd_block *b) {
  const axis *depth = &c->window.z;
  ROLLED for (int64_t i = 0; i < b->patches * c->products_pitch; i += LANES) {
    store(b->products + i, splat(0));
  }
  ROLLED for (int64_t kz = 0; kz < depth->kernel; kz++) {
    if (!is_inside(depth, b->z, kz)) continue;
    const float *slice = ring_slice(c, b->ring, tap(depth, b->z, kz)) + b->first_channel;
    ROLLED for (int64_t first = 0; first < c->channels; first += HELD_CHANNELS) {
      held_channels held = {b->panel + (kz * c->channels + first) * tap_floats(c), slice + first,
                            min(c->channels - first, HELD_CHANNELS)};
      b->ahead.next = beyond(held.taps, HELD_CHANNELS * tap_floats(c));
      int64_t patch = multiply_held(c, b, held, c->rows, 0);
      patch = multiply_held(c, b, held, c->short_rows, patch);
      multiply_held(c, b, held, c->single_rows, patch);
    }
  }
}
