// Winograd's F(4x4,3x3) on bytes, with exactly the sums of direct convolution. At the points 0, 1,
// -1, 2, -2 and infinity, the transformed inputs and weights are whole numbers that fit 16 bits.
// What follows may wrap around, and gives 576 times each sum, modulo 2^32. That decides a sum
// that fits 26 bits, which the weights must ensure.
//
// Depth taps are more terms of the same products, as in winograd.h. The input's channels are
// contiguous, and its pitches count bytes. A word holds two channels. The weights are
// [panel][point][depth tap][word] rows of `vectors * LANES` words. If each call transforms them,
// they are [panel][depth tap][word][tap] rows of as many pairs of bytes.
//
// Scratch holds the ring of transformed inputs, [depth tap][point][patch][word]; one panel's
// products, [patch][point][vectors * LANES]; and the weights just transformed, for a row of points.
#pragma once

#include "int16.h"
#include "window.h"

enum { PATCH_SIDE = 4, PATCH_SPAN = 6, PATCH_POINTS = 36, MOST_DEPTH_TAPS = 7 };
enum { FILTER_GAP = 16 };  // words between points, so that they fall into different cache sets

typedef struct {
  window window;
  int64_t channels, outputs;
  int zero_point;
  int rows, vectors, short_vectors;  // a last tile is whole too: its spare rows go unused

  // A task is a block of patches, at one depth, times a block of panels.
  int64_t block_patches, block_panels;
  int64_t patch_pitch, point_pitch;  // in the ring
  bool transforms_filters;           // whether each call transforms the weights
  int64_t prefetch_count, prefetch_pitch;
  bool prefetches_input;
} winograd_bytes;

typedef struct {
  const uint8_t *x;
  float *slices[MOST_DEPTH_TAPS], *products, *filters;
  const void *operands;
  int64_t z, first_patch, patches;
  prefetcher ahead;
} patch_block;

INLINE position patch_corner(const window *w, int64_t patch, int64_t z) {
  int64_t across = ceil_div(w->x.output, PATCH_SIDE), down = ceil_div(w->y.output, PATCH_SIDE);
  int64_t row = quotient(patch, across), image = w->batch == 1 ? 0 : quotient(row, down);
  return (position){image, z, (row - image * down) * PATCH_SIDE,
                    (patch - row * across) * PATCH_SIDE};
}

INLINE int64_t first_input(const window *w, position at) {
  return at.image * w->batch_pitch + at.z * w->z.pitch + tap(&w->y, at.y, 0) * w->y.pitch +
         tap(&w->x, at.x, 0) * w->x.pitch;
}

INLINE int64_t first_pixel_of(const window *w, position at) {
  return ((at.image * w->z.output + at.z) * w->y.output + at.y) * w->x.output + at.x;
}

INLINE float *slice_in_ring(const winograd_bytes *c, float *ring, int64_t z) {
  int64_t slot = (int64_t)((uint64_t)z % (uint64_t)c->window.z.kernel);
  return ring + slot * PATCH_POINTS * c->point_pitch;
}

INLINE void transform_six_inputs(unsigned_shorts v[], const unsigned_shorts d[]) {
  unsigned_shorts even = d[4] - d[2], odd = (d[3] - d[1]) << 1;
  unsigned_shorts far_even = d[4] - (d[2] << 2), far_odd = d[3] - (d[1] << 2);
  v[0] = ((d[0] - d[2]) << 2) + even;
  v[1] = far_even + far_odd, v[2] = far_even - far_odd;
  v[3] = even + odd, v[4] = even - odd;
  v[5] = d[5] - d[3] - (odd << 1);
}

// The weights of the last point are a quarter of their size, or they would not fit.
INLINE void transform_six_products(bits y[], const bits m[]) {
  bits near_sum = m[1] + m[2], near_difference = m[1] - m[2];
  bits far_sum = m[3] + m[4], far_difference = (m[3] - m[4]) << 1;
  y[0] = m[0] + near_sum + far_sum;
  y[1] = near_difference + far_difference;
  y[2] = near_sum + (far_sum << 2);
  y[3] = near_difference + ((far_difference + m[5]) << 2);
}

INLINE unsigned_shorts load_widened(const uint8_t *from, int64_t count) {
  uint8_t __attribute__((vector_size(2 * LANES))) raw = {0};
  __builtin_memcpy(&raw, from, (uint64_t)count);
  return __builtin_convertvector(raw, unsigned_shorts);
}

// Transforms `count` channels. A patch at the border comes as `cells`, a pointer to each of its
// inputs; any other as its `corner`.
INLINE void transform_bytes(const winograd_bytes *c, const uint8_t *corner,
                            const uint8_t *const *cells, float *to, int64_t channel,
                            int64_t count) {
  const window *w = &c->window;
  unsigned_shorts half[PATCH_SPAN][PATCH_SPAN], d[PATCH_SPAN], v[PATCH_SPAN];
  UNROLL for (int i = 0; i < PATCH_SPAN; i++) {
    UNROLL for (int j = 0; j < PATCH_SPAN; j++) {
      const uint8_t *cell =
          cells ? cells[i * PATCH_SPAN + j] : corner + (i * w->y.pitch + j * w->x.pitch);
      d[j] = load_widened(cell + channel, count);
    }
    transform_six_inputs(half[i], d);
  }
  UNROLL for (int j = 0; j < PATCH_SPAN; j++) {
    UNROLL for (int i = 0; i < PATCH_SPAN; i++) { d[i] = half[i][j]; }
    transform_six_inputs(v, d);
    if (j == 1) v[1] -= (uint16_t)(36 * c->zero_point);  // a constant shows at this point alone
    UNROLL for (int i = 0; i < PATCH_SPAN; i++) {
      store(to + (i * PATCH_SPAN + j) * c->point_pitch + channel / 2, (vec)v[i]);
    }
  }
}

INLINE void transform_all_bytes(const winograd_bytes *c, const uint8_t *corner,
                                const uint8_t *const *cells, float *to) {
  int64_t spare = c->channels % (2 * LANES), whole = c->channels - spare;
  ROLLED for (int64_t channel = 0; channel < whole; channel += 2 * LANES) {
    transform_bytes(c, corner, cells, to, channel, 2 * LANES);
  }
  if (spare) transform_bytes(c, corner, cells, to, whole, spare);
}

INLINE void transform_patch_of_bytes(const winograd_bytes *c, const uint8_t *x,
                                     const uint8_t *zeros, position at, float *to) {
  const window *w = &c->window;
  int64_t top = tap(&w->y, at.y, 0), left = tap(&w->x, at.x, 0), corner = first_input(w, at);
  if (top >= 0 && left >= 0 && top + PATCH_SPAN <= w->y.input && left + PATCH_SPAN <= w->x.input) {
    return transform_all_bytes(c, x + corner, 0, to);
  }
  const uint8_t *cells[PATCH_POINTS];
  ROLLED for (int i = 0; i < PATCH_SPAN; i++) {
    UNROLL for (int j = 0; j < PATCH_SPAN; j++) {
      bool inside = within(top + i, w->y.input) && within(left + j, w->x.input);
      cells[i * PATCH_SPAN + j] = inside ? x + (corner + i * w->y.pitch + j * w->x.pitch) : zeros;
    }
  }
  transform_all_bytes(c, 0, cells, to);
}

INLINE void multiply_slice(const winograd_bytes *c, tile *t, int vectors, const float *inputs,
                           const float *weights, prefetcher *ahead) {
  int64_t width = c->vectors * LANES, words = ceil_div(c->channels, 2);
  tile_rows a = even_rows(c->rows, inputs, c->patch_pitch, 1);
  int64_t whole = words - words % INT16_TURN;
  int16_turns(t, c->rows, vectors, &a, weights, width, 0, whole, ahead);
  UNROLL for (int i = 0; i < words % INT16_TURN; i++) {
    int16_step(t, c->rows, vectors, &a, whole + i, weights + (whole + i) * width);
  }
}

INLINE void multiply_patches(const winograd_bytes *c, patch_block *b, int vectors,
                             const float *weights, int64_t point, int64_t patch) {
  const axis *depth = &c->window.z;
  int64_t width = c->vectors * LANES, tap_pitch = ceil_div(c->channels, 2) * width;
  int64_t place = point * c->point_pitch + patch * c->patch_pitch;
  tile t;
  tile_clear(&t, c->rows, vectors);
  ROLLED for (int64_t kz = 0; kz < depth->kernel; kz++) {
    if (!is_inside(depth, b->z, kz)) continue;
    multiply_slice(c, &t, vectors, in_register(b->slices[kz] + place),
                   in_register(weights + kz * tap_pitch), &b->ahead);
  }
  UNROLL for (int m = 0; m < c->rows; m++) {
    float *to = b->products + ((patch + m) * PATCH_POINTS + point) * width;
    UNROLL for (int n = 0; n < vectors; n++) { store(to + n * LANES, t.acc[m][n]); }
  }
}

// Each point starts to fetch its share of the rows that this panel's epilogue will touch, and the
// first panel's also of the inputs that the next task will read.
INLINE void prefetch_patch_rows(const winograd_bytes *c, const patch_block *b, int64_t panel,
                                int64_t point, epilogue_fn epilogue) {
  const window *w = &c->window;
  int64_t share = ceil_div(c->block_patches * PATCH_SIDE, PATCH_POINTS);
  int64_t end = min((point + 1) * share, b->patches * PATCH_SIDE);
  ROLLED for (int64_t i = point * share; i < end; i++) {
    int64_t patch = b->first_patch + quotient(i, PATCH_SIDE), row = i & (PATCH_SIDE - 1);
    position at = patch_corner(w, patch, b->z);
    prefetch_for(epilogue, b->operands, PATCH_SIDE, 0, first_pixel_of(w, at) + row * w->x.output,
                 panel * c->vectors * LANES, c->vectors);
    if (!c->prefetches_input || panel) continue;
    at.z = tap(&w->z, b->z + 1, w->z.kernel - 1);
    if (w->z.output == 1) at = patch_corner(w, patch + c->block_patches, 0);
    uintptr_t start = (uintptr_t)b->x + (uintptr_t)(first_input(w, at) + (row + 2) * w->y.pitch);
    for (int64_t byte = 0; byte < PATCH_SIDE * w->x.pitch; byte += 64) {
      __builtin_prefetch((const void *)(start + (uintptr_t)(2 * w->x.pitch + byte)), 0, 2);
    }
  }
}

// Sets the weights of one row of points, which lie `pitch` apart.
INLINE void transform_filter_bytes(const winograd_bytes *c, int vectors, const int8_t *taps,
                                   float *to, int64_t pitch, int64_t row) {
  static const int16_t factors[PATCH_SPAN][3] = {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4},
                                                 {1, 2, 4}, {1, -2, 4},   {0, 0, 6}};
  int16_t top = factors[row][0], middle = factors[row][1], bottom = factors[row][2];
  int64_t width = c->vectors * LANES;
  ROLLED for (int64_t place = 0; place < pitch; place += width) {
    UNROLL for (int n = 0; n < vectors; n++) {
      shorts g[3];
      UNROLL for (int j = 0; j < 3; j++) {
        const int8_t *column = taps + 2 * (9 * place + j * width + n * LANES);
        g[j] = (shorts)widen_bytes(column) * top +
               (shorts)widen_bytes(column + 6 * width) * middle +
               (shorts)widen_bytes(column + 12 * width) * bottom;
      }
      shorts ends = g[0] + g[2], weighted = g[0] + 4 * g[2];
      shorts points[PATCH_SPAN] = {
          6 * g[0], -4 * (ends + g[1]), 4 * (g[1] - ends), weighted + 2 * g[1], weighted - 2 * g[1],
          6 * g[2]};
      UNROLL for (int j = 0; j < PATCH_SPAN; j++) {
        store(to + j * (pitch + FILTER_GAP) + place + n * LANES, (vec)points[j]);
      }
    }
  }
}

INLINE void convolve_panel(const winograd_bytes *c, patch_block *b, int vectors, const void *all,
                           int64_t panel, epilogue_fn epilogue) {
  int64_t pitch = c->window.z.kernel * ceil_div(c->channels, 2) * c->vectors * LANES;
  const int8_t *taps = (const int8_t *)all + panel * 18 * pitch;
  b->ahead = (prefetcher){(uintptr_t)(taps + 18 * pitch), c->prefetch_count, c->prefetch_pitch};
  ROLLED for (int64_t row = 0; row < PATCH_SPAN; row++) {
    if (c->transforms_filters) transform_filter_bytes(c, vectors, taps, b->filters, pitch, row);
    ROLLED for (int64_t j = 0; j < PATCH_SPAN; j++) {
      int64_t point = row * PATCH_SPAN + j;
      const float *weights = c->transforms_filters
                                 ? b->filters + j * (pitch + FILTER_GAP)
                                 : (const float *)all + (panel * PATCH_POINTS + point) * pitch;
      if (!c->transforms_filters) b->ahead.next = beyond(weights, max(pitch, 2048));
      prefetch_patch_rows(c, b, panel, point, epilogue);
      ROLLED for (int64_t patch = 0; patch < b->patches; patch += c->rows) {
        multiply_patches(c, b, vectors, weights, point, patch);
      }
    }
  }
}

INLINE void finish_patch(const winograd_bytes *c, const patch_block *b, const float *products,
                         position at, int64_t channel, int64_t lanes, epilogue_fn epilogue) {
  const uint32_t ninth = 0x38e38e39;  // modulo 2^32
  const window *w = &c->window;
  bits half[PATCH_SIDE][PATCH_SPAN], m[PATCH_SPAN], y[PATCH_SIDE];
  UNROLL for (int j = 0; j < PATCH_SPAN; j++) {
    UNROLL for (int i = 0; i < PATCH_SPAN; i++) {
      m[i] = load_words(products + (i * PATCH_SPAN + j) * c->vectors * LANES);
    }
    transform_six_products(y, m);
    UNROLL for (int i = 0; i < PATCH_SIDE; i++) { half[i][j] = y[i]; }
  }
  int64_t pixel = first_pixel_of(w, at), spare = w->x.output % PATCH_SIDE;
  int64_t rows = w->y.output % PATCH_SIDE ? min(w->y.output - at.y, PATCH_SIDE) : PATCH_SIDE;
  ROLLED for (int64_t i = 0; i < rows; i++, pixel += w->x.output) {
    vec sums[PATCH_SIDE];
    transform_six_products(y, half[i]);
    UNROLL for (int j = 0; j < PATCH_SIDE; j++) {
      sums[j] = __builtin_convertvector((mask)(y[j] * ninth) >> 6, vec);
    }
    if (!spare || at.x + PATCH_SIDE <= w->x.output) {
      epilogue(b->operands, sums, PATCH_SIDE, 0, pixel, channel, lanes);
      continue;
    }
    ROLLED for (int64_t j = 0; j < spare; j++) {
      epilogue(b->operands, sums + j, 1, 0, pixel + j, channel, lanes);
    }
  }
}

INLINE void finish_panel(const winograd_bytes *c, const patch_block *b, int64_t panel,
                         epilogue_fn epilogue) {
  int64_t width = c->vectors * LANES, spare = c->outputs % LANES;
  int64_t end = min((panel + 1) * width, c->outputs);
  ROLLED for (int64_t patch = 0; patch < b->patches; patch++) {
    position at = patch_corner(&c->window, b->first_patch + patch, b->z);
    const float *products = b->products + patch * PATCH_POINTS * width;
    int64_t channel = panel * width;
    ROLLED for (; channel + LANES <= end; channel += LANES, products += LANES) {
      finish_patch(c, b, products, at, channel, LANES, epilogue);
    }
    if (spare && channel < end) finish_patch(c, b, products, at, channel, spare, epilogue);
  }
}

// `zeros` holds the input's channels at their zero point. What the `previous` task left in the ring
// is used again.
INLINE void winograd_bytes_task(const winograd_bytes *c, const uint8_t *x, const void *weights,
                                const uint8_t *zeros, float *scratch, int64_t previous,
                                int64_t task, epilogue_fn epilogue, const void *operands) {
  const window *w = &c->window;
  int64_t panels = ceil_div(c->outputs, c->vectors * LANES);
  int64_t panel_blocks = ceil_div(panels, c->block_panels), per_block = panel_blocks * w->z.output;
  int64_t all = w->batch * ceil_div(w->y.output, PATCH_SIDE) * ceil_div(w->x.output, PATCH_SIDE);
  int64_t first = task / per_block * c->block_patches;
  patch_block b = {.x = x,
                   .products = scratch + w->z.kernel * PATCH_POINTS * c->point_pitch,
                   .operands = operands,
                   .z = task / panel_blocks % w->z.output,
                   .first_patch = first,
                   .patches = min(c->block_patches, all - first)};
  b.filters = b.products + c->block_patches * PATCH_POINTS * c->vectors * LANES;

  bool ring_is_warm = previous >= 0 && previous / per_block == task / per_block;
  int64_t ring_start = tap(&w->z, previous / panel_blocks % w->z.output, 0);
  ROLLED for (int64_t kz = 0; kz < w->z.kernel; kz++) {
    int64_t z = tap(&w->z, b.z, kz);
    b.slices[kz] = slice_in_ring(c, scratch, z);
    if (!within(z, w->z.input) || (ring_is_warm && within(z - ring_start, w->z.kernel))) continue;
    ROLLED for (int64_t patch = 0; patch < b.patches; patch++) {
      float *to = b.slices[kz] + patch * c->patch_pitch;
      transform_patch_of_bytes(c, x, zeros, patch_corner(w, first + patch, z), to);
    }
  }

  int64_t panel = task % panel_blocks * c->block_panels, end = min(panel + c->block_panels, panels);
  ROLLED for (; panel < end; panel++) {
    if (c->short_vectors && panel == panels - 1) {
      convolve_panel(c, &b, c->short_vectors, weights, panel, epilogue);
    } else {
      convolve_panel(c, &b, c->vectors, weights, panel, epilogue);
    }
    finish_panel(c, &b, panel, epilogue);
  }
}
