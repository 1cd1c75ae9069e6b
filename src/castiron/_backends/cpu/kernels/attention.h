// Attention for one head and a block of queries, with each query in a lane of its own.
//
// Keys and values are then only ever broadcast, so they can be read in place at any strides, and
// the softmax needs no operation across lanes. Scratch holds rows of `vectors * LANES` floats: one
// for each query channel or output channel, whichever are more, and then one for each key.
//
// Where many blocks read a long head, they share a copy that each reads as one stream. It comes
// next in scratch: the keys as [key][channel], and the values as [tile][key][rows].
//
// In bfloat16, a word holds two neighbours along the depth of a product. There is always a copy,
// with the keys as [key][two channels], and the values as [two keys][output].
#pragma once

#include "microkernel.h"
#include "vector_math.h"
#include "window.h"

// The pitches of an operand that is [outer, middle, inner, row, column].
typedef struct {
  int64_t outer, middle, inner, row, column;
} pitches;

typedef struct {
  int64_t middle, inner;  // sizes of the batch axes
  int64_t queries, keys, channels, outputs;
  pitches q, k, v, mask;
  float scale;
  int64_t past;  // keys that come before the first query
  bool masked, causal, zero_masked_rows, copies_heads, has_sinks, in_bfloat16;
  int rows, vectors, short_vectors;
  int short_keys, short_outputs;  // smaller tiles for the rows that whole ones leave, or 0
} attention;

typedef struct {
  const float *q, *k, *v, *mask;  // at this head; q and mask also at the first query
  float *channels, *scores;
  int64_t own_key;  // the last that the first query sees, if it is causal
  int64_t count, keys;
  float sink;  // one more score, whose value is zero
} attention_block;

INLINE int64_t head_offset(const attention *a, pitches p, int64_t head) {
  return head / (a->middle * a->inner) * p.outer + head / a->inner % a->middle * p.middle +
         head % a->inner * p.inner;
}

// Sets to[column] to that column of up to LANES rows, for up to LANES columns.
INLINE void load_columns(vec to[LANES], const float *from, pitches p, int64_t rows, int64_t count) {
  if (p.row != 0 && p.column == 1) return load_transposed(to, from, p.row, rows, count);
  ROLLED for (int64_t column = 0; column < count; column++, from += p.column) {
    to[column] = p.row == 0   ? splat(*from)
                 : p.row == 1 ? load_lanes(from, rows)
                              : load_strided(from, p.row, rows);
  }
}

// Lays `count` columns of the block's rows of an operand along the lanes, times `factor`.
INLINE void lay_along_lanes(const attention *a, const attention_block *b, int vectors, float *to,
                            const float *from, pitches p, int64_t count, float factor) {
  ROLLED for (int64_t query = 0; query < vectors * LANES; query += LANES) {
    int64_t rows = min(b->count - query, LANES);
    ROLLED for (int64_t column = 0; column < count; column += LANES) {
      vec square[LANES];
      int64_t columns = min(count - column, LANES);
      if (rows > 0)
        load_columns(square, from + query * p.row + column * p.column, p, rows, columns);
      for (int64_t i = 0; i < columns; i++) {
        store(to + (column + i) * a->vectors * LANES + query,
              rows > 0 ? square[i] * factor : splat(0));
      }
    }
  }
}

INLINE void attention_tile(const attention *a, int rows, int vectors, float *to, bool adds,
                           tile_rows left, const float *right, int64_t depth) {
  int64_t width = a->vectors * LANES;
  prefetcher none = {0};
  tile t;
  tile_clear(&t, rows, vectors);
  word_accumulate(a->in_bfloat16 ? BFLOATS : FLOATS, &t, rows, vectors, &left, right, width, depth,
                  &none);
  UNROLL for (int m = 0; m < rows; m++) {
    UNROLL for (int n = 0; n < vectors; n++) {
      float *place = to + m * width + n * LANES;
      store(place, adds ? t.acc[m][n] + load(place) : t.acc[m][n]);
    }
  }
}

// Rows that lie in tiles: whole tiles of `rows`, and then perhaps one of `short_rows`.
typedef struct {
  const float *start;
  int64_t count, depth, tile_pitch, row_pitch, pitch;
  int short_rows;
} tiled_matrix;

// Sets rows of scratch to `left` times other rows of scratch.
INLINE void attention_multiply(const attention *a, int vectors, float *to, bool adds,
                               tiled_matrix left, const float *right) {
  int64_t row = 0, width = a->vectors * LANES;
  const float *from = left.start;
  ROLLED for (; row + a->rows <= left.count; row += a->rows, from += left.tile_pitch) {
    tile_rows some = even_rows(a->rows, from, left.row_pitch, left.pitch);
    attention_tile(a, a->rows, vectors, to + row * width, adds, some, right, left.depth);
  }
  ROLLED for (; left.short_rows > 1 && row + left.short_rows <= left.count;
              row += left.short_rows, from += left.short_rows * left.row_pitch) {
    tile_rows few = even_rows(left.short_rows, from, left.row_pitch, left.pitch);
    attention_tile(a, left.short_rows, vectors, to + row * width, adds, few, right, left.depth);
  }
  ROLLED for (; row < left.count; row++, from += left.row_pitch) {
    tile_rows one = even_rows(1, from, left.row_pitch, left.pitch);
    attention_tile(a, 1, vectors, to + row * width, adds, one, right, left.depth);
  }
}

// For x <= 0. It is exactly zero from -88 down, and so under every mask.
INLINE vec exp_of_negative(vec x) {
  x = vec_clamp_min(x, splat(-88));
  vec rounded = x * LOG2_E + ROUNDER;
  return exp_near_zero((ROUNDER - rounded) * 0.693147181f + x) * power_of_two(rounded);
}

// Turns scores into weights that are not divided yet, and sets `scales` to do that.
INLINE void attention_softmax(const attention *a, const attention_block *b, int vectors,
                              vec scales[]) {
  int64_t width = a->vectors * LANES;
  vec hidden = splat(-__builtin_inff()), top[MOST_VECTORS], total[MOST_VECTORS];
  if (a->causal) {
    ROLLED for (int64_t key = b->own_key + 1; key < b->keys; key++) {
      for (int n = 0; n < vectors; n++) {
        float *place = b->scores + key * width + n * LANES;
        store(place, vec_where(first_lanes(key - b->own_key - n * LANES), hidden, load(place)));
      }
    }
  }
  UNROLL for (int n = 0; n < vectors; n++) { top[n] = a->has_sinks ? splat(b->sink) : hidden; }
  ROLLED for (int64_t key = 0; key < b->keys; key++) {
    UNROLL for (int n = 0; n < vectors; n++) {
      top[n] = vec_where(load(b->scores + key * width + n * LANES) > top[n],
                         load(b->scores + key * width + n * LANES), top[n]);
    }
  }
  UNROLL for (int n = 0; n < vectors; n++) {
    top[n] = vec_where(top[n] == hidden, splat(0), top[n]);
    total[n] = a->has_sinks ? exp_of_negative(b->sink - top[n]) : splat(0);
  }
  ROLLED for (int64_t key = 0; key < b->keys; key++) {
    UNROLL for (int n = 0; n < vectors; n++) {
      float *place = b->scores + key * width + n * LANES;
      vec weight = exp_of_negative(load(place) - top[n]);
      store(place, weight);
      total[n] += weight;
    }
  }
  UNROLL for (int n = 0; n < vectors; n++) {
    mask is_masked = (total[n] == splat(0)) & splat_mask(a->zero_masked_rows);
    scales[n] = vec_where(is_masked, splat(0), 1.0f / total[n]);
  }
}

INLINE int64_t attention_words(const attention *a, int64_t depth) {
  return a->in_bfloat16 ? (depth + 1) / 2 : depth;
}

// Rounds `count` rows of scratch to bfloat16, and leaves half as many rows of words.
INLINE void pair_rows(const attention *a, int vectors, float *rows, int64_t count) {
  int64_t width = a->vectors * LANES;
  ROLLED for (int64_t row = 0; row < count; row += 2) {
    UNROLL for (int n = 0; n < vectors; n++) {
      const float *from = rows + row * width + n * LANES;
      vec next = row + 1 < count ? load(from + width) : splat(0);
      store(rows + row / 2 * width + n * LANES, (vec)bfloat_pairs(load(from), next));
    }
  }
}

INLINE void attention_queries(const attention *a, const attention_block *b, int vectors) {
  lay_along_lanes(a, b, vectors, b->channels, b->q, a->q, a->channels, a->scale);
  if (a->masked) lay_along_lanes(a, b, vectors, b->scores, b->mask, a->mask, b->keys, 1);
  int64_t key_pitch = a->copies_heads ? attention_words(a, a->channels) : a->k.row;
  tiled_matrix keys = {.start = b->k,
                       .count = b->keys,
                       .depth = attention_words(a, a->channels),
                       .tile_pitch = a->rows * key_pitch,
                       .row_pitch = key_pitch,
                       .pitch = a->copies_heads ? 1 : a->k.column,
                       .short_rows = a->short_keys};
  tiled_matrix values = {.start = b->v,
                         .count = a->outputs,
                         .depth = attention_words(a, b->keys),
                         .tile_pitch = a->rows * (a->copies_heads ? a->keys : a->v.column),
                         .row_pitch = a->v.column,
                         .pitch = a->copies_heads ? a->rows : a->v.row,
                         .short_rows = a->short_outputs};
  if (a->in_bfloat16) {
    values.tile_pitch = a->rows, values.row_pitch = 1, values.pitch = a->outputs;
    pair_rows(a, vectors, b->channels, a->channels);
  }
  attention_multiply(a, vectors, b->scores, a->masked, keys, b->channels);
  vec scales[MOST_VECTORS];
  attention_softmax(a, b, vectors, scales);
  if (a->in_bfloat16) pair_rows(a, vectors, b->scores, b->keys);
  attention_multiply(a, vectors, b->channels, false, values, b->scores);
  ROLLED for (int64_t channel = 0; channel < a->outputs; channel++) {
    UNROLL for (int n = 0; n < vectors; n++) {
      float *place = b->channels + (channel * a->vectors + n) * LANES;
      store(place, load(place) * scales[n]);
    }
  }
}

INLINE int64_t keys_seen(const attention *a) {
  return a->causal ? min(a->past + a->queries, a->keys) : a->keys;
}

// A key's channels and a value's must lie side by side.
INLINE void copy_head(const attention *a, const float *k, const float *v, float *keys,
                      float *values) {
  ROLLED for (int64_t key = 0; key < keys_seen(a); key++, k += a->k.row, v += a->v.row) {
    __builtin_memcpy(keys + key * a->channels, k, 4 * (uint64_t)a->channels);
    UNROLL for (int64_t first = 0; first < a->outputs; first += a->rows) {
      __builtin_memcpy(values + first * a->keys + key * a->rows, v + first,
                       4 * (uint64_t)min(a->rows, a->outputs - first));
    }
  }
}

// Of a row that has `count` columns, those from `first` on, and zeros after them.
INLINE vec load_in_row(const float *from, pitches p, int64_t row, int64_t first, int64_t count) {
  int64_t lanes = count % LANES ? min(count - first, LANES) : LANES;
  from += row * p.row + first * p.column;
  return p.column == 1 ? load_lanes(from, lanes) : load_strided(from, p.column, lanes);
}

// A store may run into the next row, or past the last: scratch has a vector to spare.
INLINE void round_head(const attention *a, const float *k, const float *v, float *keys,
                       float *values) {
  int64_t count = keys_seen(a);
  ROLLED for (int64_t key = 0; key < count; key++, keys += attention_words(a, a->channels)) {
    for (int64_t first = 0; first < a->channels; first += LANES) {
      uint16_lanes raw = round_to_bfloat16(load_in_row(k, a->k, key, first, a->channels));
      __builtin_memcpy(keys + first / 2, &raw, sizeof raw);
    }
  }
  ROLLED for (int64_t key = 0; key < count; key += 2, values += a->outputs) {
    for (int64_t first = 0; first < a->outputs; first += LANES) {
      vec next = key + 1 < count ? load_in_row(v, a->v, key + 1, first, a->outputs) : splat(0);
      store(values + first, (vec)bfloat_pairs(load_in_row(v, a->v, key, first, a->outputs), next));
    }
  }
}

// For the epilogue, a head is a group and a query is a pixel.
INLINE void attention_task(const attention *a, const float *q, const float *k, const float *v,
                           const float *bias, const float *sinks, float *scratch, int64_t previous,
                           int64_t task, epilogue_fn epilogue, const void *operands) {
  int64_t width = a->vectors * LANES, blocks = ceil_div(a->queries, width);
  int64_t head = task / blocks, first = task % blocks * width,
          count = min(a->queries - first, width);
  attention_block b = {.q = q + head_offset(a, a->q, head) + first * a->q.row,
                       .k = k + head_offset(a, a->k, head),
                       .v = v + head_offset(a, a->v, head),
                       .mask = bias + head_offset(a, a->mask, head) + first * a->mask.row,
                       .channels = scratch,
                       .scores = scratch + max(a->channels, a->outputs) * width,
                       .own_key = a->past + first,
                       .count = count,
                       .sink = a->has_sinks ? sinks[head] : 0,
                       .keys = a->causal ? min(a->past + first + count, a->keys) : a->keys};
  if (a->copies_heads) {
    float *keys = b.scores + a->keys * width;
    float *values = keys + a->keys * attention_words(a, a->channels);
    bool is_new = previous < 0 || previous / blocks != head;
    if (is_new && a->in_bfloat16) round_head(a, b.k, b.v, keys, values);
    if (is_new && !a->in_bfloat16) copy_head(a, b.k, b.v, keys, values);
    b.k = keys, b.v = values;
  }
  if (a->short_vectors && count <= a->short_vectors * LANES) {
    attention_queries(a, &b, a->short_vectors);
  } else {
    attention_queries(a, &b, a->vectors);
  }

  ROLLED for (int64_t query = 0; query < count; query += LANES) {
    ROLLED for (int64_t channel = 0; channel < a->outputs; channel += LANES) {
      vec square[LANES];
      int64_t lanes = a->outputs % LANES ? min(a->outputs - channel, LANES) : LANES;
      load_transposed(square, b.channels + channel * width + query, width, lanes, LANES);
      ROLLED for (int64_t i = 0; i < min(count - query, LANES); i++) {
        epilogue(operands, &square[i], 1, head, first + query + i, channel, lanes);
      }
    }
  }
}
