// The product in a recurrent layer's step: a few rows of state, times weights that every step reads
// again. Those are packed as [panel][depth][vectors * LANES].
#pragma once

#include "dots.h"
#include "tile.h"
#include "vector_math.h"

enum { MOST_STATE_ROWS = 32, MOST_SUMS = 24 };

typedef enum {
  WEIGHT_FLOATS,
  WEIGHT_HALVES,
  WEIGHT_BYTES,       // with a scale for each column
  WEIGHT_BYTE_PAIRS,  // the same, two depths in each lane, for rows that are rounded to int16
} weight_format;

typedef struct {
  weight_format format;
  int tile_rows, vectors;
  int64_t depth;
  bool prefetches;
} recurrent_matrix;

typedef struct {
  const float *x;
  int64_t x_pitch, rows;
  const char *weights;
  const float *scales;
  int64_t panels;
  float *sums;
  int64_t sums_pitch;
  const float *row_scales;  // of rows that are rounded
} recurrent_product;

INLINE int64_t depth_in_words(const recurrent_matrix *m) {
  return m->format == WEIGHT_BYTE_PAIRS ? ceil_div(m->depth, 2) : m->depth;
}

INLINE int64_t vector_bytes(const recurrent_matrix *m) {
  return LANES * (m->format == WEIGHT_FLOATS ? 4 : m->format == WEIGHT_BYTES ? 1 : 2);
}

INLINE int64_t panel_bytes(const recurrent_matrix *m) {
  return depth_in_words(m) * m->vectors * vector_bytes(m);
}

INLINE vec load_weights(weight_format format, const void *from) {
  switch (format) {
    case WEIGHT_HALVES:
      return load_float16(from, 1, LANES);
    case WEIGHT_BYTES:
      return load_int8(from, 1, LANES);
    case WEIGHT_BYTE_PAIRS:
      return (vec)widen_bytes(from);
    default:
      return load(from);
  }
}

INLINE vec add_weighted(weight_format format, vec sums, vec x, vec weights) {
  if (format != WEIGHT_BYTE_PAIRS) return sums + x * weights;
  return (vec)in_order((bits)sums + short_pairs((shorts)x, (shorts)weights));
}

// Every sum adds its terms in the same order, whatever tile it is in.
INLINE void product_tile(const recurrent_matrix *m, const recurrent_product *p, int64_t row,
                         int rows, int64_t panel, int panels, prefetcher ahead) {
  int vectors = panels * m->vectors;
  const float *x = p->x + row * p->x_pitch;
  const char *weights = p->weights + panel * panel_bytes(m);
  vec sums[MOST_SUMS];
  UNROLL for (int i = 0; i < rows * vectors; i++) { sums[i] = splat(0); }
  TWICE for (int64_t k = 0; k < depth_in_words(m); k++) {
    if (ahead.count) fetch_next(&ahead);
    vec elements[MOST_SUMS], columns[MOST_SUMS];
    // Whichever operand has fewer vectors stays in registers.
    UNROLL for (int i = 0; i < rows * vectors; i++) {
      int r = rows < vectors ? i % rows : i / vectors, n = rows < vectors ? i / rows : i % vectors;
      int64_t place = n / m->vectors * panel_bytes(m) + n % m->vectors * vector_bytes(m);
      if (r == 0) columns[n] = load_weights(m->format, weights + place);
      const float *word = x + r * p->x_pitch + k;
      if (n == 0)
        elements[r] = m->format == WEIGHT_BYTE_PAIRS ? (vec)splat_word(word) : splat(*word);
      sums[r * vectors + n] =
          add_weighted(m->format, sums[r * vectors + n], elements[r], columns[n]);
    }
    weights += m->vectors * vector_bytes(m);
  }
  UNROLL for (int i = 0; i < rows * vectors; i++) {
    int64_t r = row + i / vectors, column = (panel * m->vectors + i % vectors) * LANES;
    vec sum = sums[i];
    if (m->format == WEIGHT_BYTE_PAIRS) {
      sum = __builtin_convertvector((mask)sum, vec) * p->row_scales[r];
    }
    if (m->format >= WEIGHT_BYTES) sum *= load(p->scales + column);
    store(p->sums + r * p->sums_pitch + column, sum);
  }
}

// The rows that fill no whole tile take two panels at once, to keep enough sums under way.
INLINE void product_of_spare_rows(const recurrent_matrix *m, const recurrent_product *p,
                                  int64_t panel, int64_t panels) {
  int64_t spare = p->rows % m->tile_rows;
  UNROLL for (int rows = 1; rows < m->tile_rows; rows++) {
    if (rows != spare) continue;
    if (panels == 2 && 2 * rows <= m->tile_rows) {
      product_tile(m, p, p->rows - rows, rows, panel, 2, (prefetcher){0});
    } else {
      ROLLED for (int64_t n = 0; n < panels; n++) {
        product_tile(m, p, p->rows - rows, rows, panel + n, 1, (prefetcher){0});
      }
    }
  }
}

// Scales a row to fill int16, or less if a sum could overflow, and returns what undoes that.
INLINE float round_state(int16_t *to, const float *row, int64_t depth) {
  float limit = (float)min(INT16_MAX, INT32_MAX / (128 * depth));
  vec largest = splat(0x1p-100f);
  for (int64_t k = 0; k < depth; k += LANES) {
    largest = vec_maximum(largest, vec_abs(load_lanes(row + k, depth - k)));
  }
  float size = across_lanes(largest, vec_maximum), factor = limit / size;
  for (int64_t k = 0; k < depth; k += LANES) {
    store_int16(to + k, 1, load_lanes(row + k, depth - k) * factor, LANES);
  }
  return size / limit;
}

// Steps take turns to go `backwards`, so that each starts with the weights that the last one left
// in the cache. `room` takes the rounded rows.
INLINE void multiply_state(const recurrent_matrix *m, recurrent_product p, float *room,
                           bool backwards) {
  float row_scales[MOST_STATE_ROWS];
  if (m->format == WEIGHT_BYTE_PAIRS) {
    ROLLED for (int64_t r = 0; r < p.rows; r++) {
      void *to = room + r * p.x_pitch;
      row_scales[r] = round_state(to, p.x + r * p.x_pitch, m->depth);
    }
    p.x = room, p.row_scales = row_scales;
  }
  int64_t pairs = ceil_div(p.panels, 2), tiles = p.rows / m->tile_rows;
  // Each tile fetches its share of the next panel.
  int64_t share = ceil_div(m->vectors * vector_bytes(m), max(tiles, 1));
  ROLLED for (int64_t pair = 0; pair < pairs; pair++) {
    int64_t first = 2 * (backwards ? pairs - 1 - pair : pair), count = min(p.panels - first, 2);
    ROLLED for (int64_t n = 0; n < count; n++) {
      int64_t panel = first + (backwards ? count - 1 - n : n), next = panel + (backwards ? -1 : 1);
      ROLLED for (int64_t t = 0; t < tiles; t++) {
        int64_t place = next * panel_bytes(m) + t * share * depth_in_words(m);
        prefetcher ahead = {(uintptr_t)p.weights + (uintptr_t)place, m->prefetches, share};
        product_tile(m, &p, t * m->tile_rows, m->tile_rows, panel, 1, ahead);
      }
    }
    product_of_spare_rows(m, &p, first, count);
  }
}
