// GEMM in float32 on weights that are stored as integers of 4 or 8 bits, and dequantised as they
// are used. Unlike block_quantised.h, it rounds no input.
//
// A panel is `vectors * LANES` outputs. For each `group` of inputs it holds their float scales,
// their int8 zero points or float offsets if they have any, and then rows with a signed byte for
// each output. With 4 bits, a byte has two neighbouring inputs, the first in its low nibble.
#pragma once

#include "small_types.h"
#include "tile.h"
#include "window.h"

enum { MOST_DIRECT_ROWS = 2, WEIGHT_PREFETCH_BYTES = 1024 };

typedef enum { NO_SHIFT, ZERO_POINTS, OFFSETS } weight_shift;
typedef enum { AS_FLOAT32, AS_BFLOAT16, AS_FLOAT16 } weight_rounding;

typedef struct {
  int64_t pixels, pitch, channels, outputs;
  int64_t group;  // it divides `channels`, and with 4 bits it is even
  int bits;
  weight_shift shift;
  weight_rounding rounding;
  int rows, vectors;
  int64_t block_pixels, block_panels;  // one task's
} weight_only;

typedef struct {
  vec scales[MOST_VECTORS], shifts[MOST_VECTORS];
  const int8_t *rows;
} weight_group;

INLINE int64_t panel_width(const weight_only *g) { return g->vectors * LANES; }

INLINE int64_t head_bytes(const weight_only *g) {
  return panel_width(g) * (g->shift == OFFSETS ? 8 : g->shift == ZERO_POINTS ? 5 : 4);
}

INLINE weight_group open_group(const weight_only *g, const int8_t *weights, int64_t panel,
                               int64_t first) {
  int64_t bytes = head_bytes(g) + panel_width(g) * g->group * g->bits / 8;
  const int8_t *head = weights + (panel * g->channels + first) / g->group * bytes;
  const int8_t *shifts = head + 4 * panel_width(g);
  weight_group w = {.rows = head + head_bytes(g)};
  UNROLL for (int n = 0; n < g->vectors; n++) {
    w.scales[n] = load((const float *)(const void *)head + n * LANES);
    if (g->shift == ZERO_POINTS) w.shifts[n] = load_int8(shifts + n * LANES, 1, LANES);
    if (g->shift == OFFSETS) w.shifts[n] = load((const float *)(const void *)shifts + n * LANES);
  }
  return w;
}

// The weights for input `k + next` of a group. `k` is even, and `next` is a constant 0 or 1.
INLINE vec dequantised(const weight_only *g, const weight_group *w, int64_t k, int next, int n) {
  const int8_t *row = w->rows + (g->bits == 4 ? k / 2 : k + next) * panel_width(g);
  mask whole = __builtin_convertvector(read_int8(row + n * LANES, 1, LANES), mask);
  if (g->bits == 4) whole = next ? whole >> 4 : (mask)((bits)whole << 28) >> 28;
  vec value = __builtin_convertvector(whole, vec);
  value = (g->shift == ZERO_POINTS ? value - w->shifts[n] : value) * w->scales[n];
  if (g->shift == OFFSETS) value += w->shifts[n];
  if (g->rounding == AS_BFLOAT16) return vec_to_bfloat16(value);
  return g->rounding == AS_FLOAT16 ? vec_to_float16(value) : value;
}

// Walks a panel. With a row `x`, it adds the products for even and odd inputs to two rows of `t`,
// so that none waits for the last. Without, it writes the weights to `floats`.
INLINE void walk_panel(const weight_only *g, const int8_t *weights, int64_t panel, bool multiplies,
                       const float *x, tile *t, float *floats) {
  ROLLED for (int64_t first = 0; first < g->channels; first += g->group) {
    weight_group w = open_group(g, weights, panel, first);
    ROLLED for (int64_t k = 0; k < g->group; k += 2) {
      uintptr_t ahead = (uintptr_t)(k * panel_width(g) * g->bits / 8 + WEIGHT_PREFETCH_BYTES);
      __builtin_prefetch((const void *)((uintptr_t)w.rows + ahead), 0, 3);
      UNROLL for (int next = 0; next < 2; next++) {
        if (g->group % 2 && k + next == g->group) continue;
        UNROLL for (int n = 0; n < g->vectors; n++) {
          vec weight = dequantised(g, &w, k, next, n);
          if (multiplies) {
            t->acc[next][n] += splat(x[first + k + next]) * weight;
          } else {
            store(floats + (first + k + next) * panel_width(g) + n * LANES, weight);
          }
        }
      }
    }
  }
}

// Of a tile's `rows`, only the first `count` are real.
INLINE void finish_tile(const weight_only *g, const tile *t, int rows, int64_t count, int64_t pixel,
                        int64_t panel, epilogue_fn epilogue, const void *operands) {
  UNROLL for (int n = 0; n < g->vectors; n++) {
    int64_t channel = panel * panel_width(g) + n * LANES;
    int64_t lanes = g->outputs % LANES ? min(g->outputs - channel, LANES) : LANES;
    if (g->outputs % panel_width(g) && channel >= g->outputs) continue;
    vec sums[MOST_ROWS];
    UNROLL for (int m = 0; m < rows; m++) { sums[m] = t->acc[m][n]; }
    if (count >= rows) {
      epilogue(operands, sums, rows, 0, pixel, channel, lanes);
      continue;
    }
    ROLLED for (int64_t m = 0; m < count; m++) {
      epilogue(operands, &sums[m], 1, 0, pixel + m, channel, lanes);
    }
  }
}

// A task with more than a few rows dequantises each panel once, into scratch.
INLINE void weight_only_task(const weight_only *g, const float *x, const void *weights,
                             float *scratch, int64_t previous, int64_t task, epilogue_fn epilogue,
                             const void *operands) {
  (void)previous;
  int64_t panels = ceil_div(g->outputs, panel_width(g)), blocks = ceil_div(panels, g->block_panels);
  int64_t first = task / blocks * g->block_pixels, end = min(first + g->block_pixels, g->pixels);
  int64_t panel = task % blocks * g->block_panels, last = min(panel + g->block_panels, panels);
  ROLLED for (; panel < last; panel++) {
    tile t;
    if (g->pixels <= MOST_DIRECT_ROWS || g->block_pixels <= MOST_DIRECT_ROWS) {
      ROLLED for (int64_t pixel = first; pixel < end; pixel++) {
        tile_clear(&t, 2, g->vectors);
        walk_panel(g, weights, panel, true, x + pixel * g->pitch, &t, scratch);
        UNROLL for (int n = 0; n < g->vectors; n++) { t.acc[0][n] += t.acc[1][n]; }
        finish_tile(g, &t, 1, 1, pixel, panel, epilogue, operands);
      }
      continue;
    }
    walk_panel(g, weights, panel, false, x, &t, scratch);
    ROLLED for (int64_t pixel = first; pixel < end; pixel += g->rows) {
      tile_rows a = {.apart = 0};
      UNROLL for (int m = 0; m < g->rows; m++) {  // a last tile repeats its last row
        a.start[m] = x + min(pixel + m, end - 1) * g->pitch, a.pitch[m] = 1;
      }
      prefetcher nothing = {0};
      tile_clear(&t, g->rows, g->vectors);
      tile_accumulate(&t, g->rows, g->vectors, &a, scratch, panel_width(g), g->channels, &nothing);
      finish_tile(g, &t, g->rows, end - pixel, pixel, panel, epilogue, operands);
    }
  }
}
