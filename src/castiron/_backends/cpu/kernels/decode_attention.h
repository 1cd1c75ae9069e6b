// Decode attention: one query in each head, as when a language model writes. Vectors run along the
// channels, which are contiguous and fill whole vectors. Keys and values may be float16.
//
// Heads that share keys are the rows of a tile, so that those are read once. A task takes CHUNK
// keys, and writes for each row the weighted sum of the values, the top score, and the weights'
// sum.
#pragma once

#include "attention.h"
#include "small_types.h"

enum { CHUNK = 128, MOST_SHARING = 4, KEYS_AT_ONCE = 2 };

typedef struct {
  attention all;  // its queries are the heads that share keys
  bool halves;
  int64_t chunks;  // that the result has room for
} decode_attention;

INLINE const char *cache_at(const decode_attention *l, const void *cache, int64_t index) {
  return (const char *)cache + index * (l->halves ? 2 : 4);
}

INLINE vec load_cache(const decode_attention *l, const void *cache, int64_t index) {
  const void *from = cache_at(l, cache, index);
  return l->halves ? load_float16(from, 1, LANES) : load(from);
}

// Fetches the row that is `index` elements on, which need not exist.
INLINE void prefetch_row(const decode_attention *l, const void *cache, int64_t index,
                         int64_t count) {
  int64_t size = l->halves ? 2 : 4;
  UNROLL for (int64_t byte = 0; byte < count * size; byte += 64) {
    __builtin_prefetch((const void *)((uintptr_t)cache + (uintptr_t)(index * size + byte)), 0, 2);
  }
}

// Sets each row's scores for LANES keys. Those from `count` on repeat the last.
INLINE void score_keys(const decode_attention *l, vec scores[], const float *const q[],
                       const void *k, const void *v, int64_t first, int64_t count) {
  const attention *a = &l->all;
  float partial[MOST_SHARING][LANES * LANES];
  ROLLED for (int64_t i = 0; i < LANES; i += KEYS_AT_ONCE) {
    tile t;
    tile_clear(&t, a->rows, KEYS_AT_ONCE);
    UNROLL for (int n = 0; n < KEYS_AT_ONCE; n++) {
      prefetch_row(l, v, (first + i + n) * a->v.row, a->outputs);
      prefetch_row(l, k, (first + i + n + 2 * LANES) * a->k.row, a->channels);
    }
    for (int64_t channel = 0; channel < a->channels; channel += LANES) {
      UNROLL for (int n = 0; n < KEYS_AT_ONCE; n++) {
        vec key = load_cache(l, k, min(first + i + n, count - 1) * a->k.row + channel);
        UNROLL for (int m = 0; m < a->rows; m++) { t.acc[m][n] += load(q[m] + channel) * key; }
      }
    }
    UNROLL for (int m = 0; m < a->rows; m++) {
      UNROLL for (int n = 0; n < KEYS_AT_ONCE; n++) {
        store(partial[m] + (i + n) * LANES, t.acc[m][n]);
      }
    }
  }
  UNROLL for (int m = 0; m < a->rows; m++) {
    vec columns[LANES];
    load_square(columns, partial[m], LANES);
    UNROLL for (int lane = 1; lane < LANES; lane++) { columns[0] += columns[lane]; }
    scores[m] = columns[0] * a->scale;
  }
}

// Turns one row's scores into weights, and writes their top and their sum.
INLINE void weigh_keys(float *scores, int64_t count, float *statistics) {
  vec top = splat(-__builtin_inff()), total = {0};
  ROLLED for (int64_t key = 0; key < count; key += LANES) {
    top = vec_maximum(top, load(scores + key));
  }
  statistics[0] = across_lanes(top, vec_maximum);
  float shift = statistics[0] == -__builtin_inff() ? 0 : statistics[0];
  ROLLED for (int64_t key = 0; key < count; key += LANES) {
    vec weights = exp_of_negative(load(scores + key) - shift);
    store(scores + key, weights);
    total += weights;
  }
  statistics[1] = across_lanes(total, vec_add);
}

INLINE void sum_values(const decode_attention *l, float *const to[], float weights[][CHUNK],
                       const void *k, const void *v, int64_t count) {
  const attention *a = &l->all;
  ROLLED for (int64_t channel = 0; channel < a->outputs; channel += a->vectors * LANES) {
    tile t;
    tile_clear(&t, a->rows, a->vectors);
    ROLLED for (int64_t key = 0; key < count; key++) {
      if (channel == 0) prefetch_row(l, k, (CHUNK + key) * a->k.row, a->channels);
      UNROLL for (int n = 0; n < a->vectors; n++) {
        vec value = load_cache(l, v, key * a->v.row + channel + n * LANES);
        UNROLL for (int m = 0; m < a->rows; m++) { t.acc[m][n] += weights[m][key] * value; }
      }
    }
    UNROLL for (int m = 0; m < a->rows; m++) {
      UNROLL for (int n = 0; n < a->vectors; n++) {
        store(to[m] + channel + n * LANES, t.acc[m][n]);
      }
    }
  }
}

// The result is [head][query][chunk][outputs + LANES].
INLINE void decode_attention_task(const decode_attention *l, const float *q, const void *k,
                                  const void *v, const float *bias, float *result, int64_t task) {
  const attention *a = &l->all;
  int64_t chunks = ceil_div(a->keys, CHUNK), blocks = ceil_div(a->queries, a->rows);
  int64_t head = task / (chunks * blocks), chunk = task / blocks % chunks;
  int64_t first = chunk * CHUNK, count = min(a->keys - first, CHUNK);
  k = cache_at(l, k, head_offset(a, a->k, head) + first * a->k.row);
  v = cache_at(l, v, head_offset(a, a->v, head) + first * a->v.row);

  const float *queries[MOST_SHARING], *masks[MOST_SHARING];
  float *to[MOST_SHARING], weights[MOST_SHARING][CHUNK];
  UNROLL for (int m = 0; m < a->rows; m++) {  // a last tile that is not full repeats its last row
    int64_t query = min(task % blocks * a->rows + m, a->queries - 1);
    queries[m] = q + head_offset(a, a->q, head) + query * a->q.row;
    masks[m] = bias + head_offset(a, a->mask, head) + query * a->mask.row + first * a->mask.column;
    to[m] = result + ((head * a->queries + query) * l->chunks + chunk) * (a->outputs + LANES);
  }
  ROLLED for (int64_t key = 0; key < count; key += LANES) {
    vec scores[MOST_SHARING];
    score_keys(l, scores, queries, k, v, key, count);
    UNROLL for (int m = 0; m < a->rows; m++) {
      if (a->masked) {
        scores[m] += load_strided(masks[m] + key * a->mask.column, a->mask.column, count - key);
      }
      store(weights[m] + key,
            vec_where(first_lanes(count - key), scores[m], splat(-__builtin_inff())));
    }
  }
  ROLLED for (int m = 0; m < a->rows; m++) { weigh_keys(weights[m], count, to[m] + a->outputs); }
  sum_values(l, to, weights, k, v, count);
}
