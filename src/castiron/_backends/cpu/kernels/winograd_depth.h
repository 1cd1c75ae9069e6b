// F(2,3) along the depth: two slices of outputs from four products at each point, in place of six.
// Each output still reads only its own three slices. The ring holds all four, with zeros for those
// in the padding, and a tile combines them just before it multiplies.
#pragma once

#include "winograd_patches.h"
#include "winograd_transforms.h"

// Sets `to`, which is [depth point][row][cell], from `rows` patches at one `place` in the ring.
INLINE void transform_depth(const winograd *c, const winograd_block *b, int rows, int64_t place,
                            float *to, int64_t cell) {
  const float *slices[4];
  UNROLL for (int i = 0; i < 4; i++) {
    slices[i] = ring_slice(c, b->ring, tap(&c->window.z, b->z, i)) + place;
  }
  ROLLED for (int64_t channel = 0; channel < cell; channel += LANES) {
    UNROLL for (int m = 0; m < rows; m++) {
      vec d[4], v[4];
      UNROLL for (int i = 0; i < 4; i++) { d[i] = load(slices[i] + m * c->patch_pitch + channel); }
      input_transform_4(v, d);
      UNROLL for (int i = 0; i < 4; i++) { store(to + (i * rows + m) * cell + channel, v[i]); }
    }
  }
}

// The upper slice is the sum of products 0, 1 and 2. The lower one is 1 less 2, plus 3.
INLINE void multiply_slice_pair(const winograd *c, winograd_block *b, int rows, int vectors,
                                const float *weights, int64_t point, int64_t patch) {
  int64_t width = c->vectors * LANES, cell = ceil_div(c->channels, LANES) * LANES;
  transform_depth(c, b, rows, point * c->point_pitch + patch * c->patch_pitch, b->spare, cell);
  float *upper = b->products + patch * c->products_pitch + point * width;
  float *lower = upper + c->block_patches * c->products_pitch;
  tile t;
  tile_clear(&t, rows, vectors);
  UNROLL for (int turn = 0; turn < 4; turn++) {
    int i = turn == 2 ? 0 : turn == 3 ? 3 : turn + 1;
    tile_rows a = even_rows(rows, b->spare + i * rows * cell, cell, 1);
    tile_accumulate(&t, rows, vectors, &a, weights + i * c->channels * width, width, c->channels,
                    &b->ahead);
    UNROLL for (int m = 0; m < rows; m++) {
      UNROLL for (int n = 0; n < vectors; n++) {
        int64_t at = m * c->products_pitch + n * LANES;
        vec sums = t.acc[m][n];
        if (i == 1) store(lower + at, sums), t.acc[m][n] = splat(0);
        if (i == 2) t.acc[m][n] += load(lower + at), store(lower + at, load(lower + at) - sums);
        if (i == 0) store(upper + at, sums), t.acc[m][n] = load(lower + at);
        if (i == 3) store(lower + at, sums);
      }
    }
  }
}
