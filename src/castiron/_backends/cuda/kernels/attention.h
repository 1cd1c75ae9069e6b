// Attention with an online softmax, so that scores never leave the registers. A block takes some
// queries of one head through all of its keys; each warp has 16 of them.
//
// Rows of q, k and v are contiguous, and start at multiples of 16 bytes. The mask is float.
#pragma once

#include "tile.h"

typedef struct {
  int queries, keys, channels, outputs;
  int64_t q_pitch, k_pitch, v_pitch, mask_row_pitch, mask_column_pitch;
  float scale;
  bool halves, masked, causal, zero_masked_rows;
  int past;
  int warps, tile_keys;
  epilogue_shape epilogue;
} attention;

// Rows are padded with zeros to a multiple of 16 elements.
INLINE int padded_chunks(const attention *a, int elements) {
  return ceil_div32(elements, 16) * (a->halves ? 2 : 4);
}

// Copies `count` rows, from the `first`. Those from `stop` on become zeros.
INLINE void load_rows(const attention *a, char *to, const char *from, int64_t pitch, int elements,
                      int first, int count, int stop) {
  const int size = a->halves ? 2 : 4, chunks = padded_chunks(a, elements);
  ROLLED for (int item = thread_index(); item < count * chunks; item += a->warps * WARP) {
    const int row = quotient32(item, chunks), start = remainder32(item, chunks) * CHUNK;
    const int bytes = first + row < stop ? max32(min32(elements * size - start, CHUNK), 0) : 0;
    cp_async(to + row * row_bytes(chunks) + start,
             from + (bytes ? (first + row) * pitch * size + start : 0), bytes, false);
  }
}

// Of the two rows that a thread has a part of.
typedef struct {
  float peak[2];
  float total[2];  // of this thread's columns
} softmax_state;

// The other threads of a row are those whose lanes differ in the last two bits.
INLINE float from_lane(float x, int lanes) { return float_of(shuffle_xor(bits_of(x), lanes)); }

// Turns scores into weights, and scales what has been summed so far to match.
INLINE void soften(const attention *a, accumulators scores, accumulators sums, softmax_state *s,
                   const float *mask, int first_query, int first_key) {
  const int fragments = a->tile_keys / FRAGMENT_COLUMNS;
  UNROLL for (int half = 0; half < 2; half++) {
    const int query = min32(first_query + fragment_row(2 * half), a->queries - 1);
    const int stop = a->causal ? min32(a->past + query + 1, a->keys) : a->keys;
    float peak = s->peak[half];
    UNROLL for (int j = 0; j < 2 * fragments; j++) {
      float *score = &scores[0][j / 2][2 * half + j % 2];
      const int key = first_key + j / 2 * FRAGMENT_COLUMNS + fragment_column(j);
      const int64_t at = query * a->mask_row_pitch + min32(key, a->keys - 1) * a->mask_column_pitch;
      *score = key < stop ? *score * a->scale + (a->masked ? mask[at] : 0) : -__builtin_inff();
      peak = *score > peak ? *score : peak;
    }
    UNROLL for (int lanes = 1; lanes < 4; lanes *= 2) {
      const float other = from_lane(peak, lanes);
      peak = other > peak ? other : peak;
    }
    const float base = peak == -__builtin_inff() ? 0 : peak;
    const float fade = fast_exp(s->peak[half] - base);
    s->peak[half] = peak;
    s->total[half] *= fade;
    UNROLL for (int j = 0; j < 2 * fragments; j++) {
      float *score = &scores[0][j / 2][2 * half + j % 2];
      *score = fast_exp(*score - base);
      s->total[half] += *score;
    }
    UNROLL for (int j = 0; j < 4 * ceil_div32(a->outputs, 16); j++) {
      sums[0][j / 2][2 * half + j % 2] *= fade;
    }
  }
}

// Two fragments of weights, rounded, are one left operand of `mma`.
INLINE void add_halves(const attention *a, accumulators sums, accumulators weights, const char *v) {
  const int lane = lane_index(), pitch = row_bytes(padded_chunks(a, a->outputs));
  v += (lane & 15) * pitch + (lane >> 4) * CHUNK;
  UNROLL for (int k = 0; k < a->tile_keys / 16; k++) {
    uint32_t left[4], right[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const float *pair = &weights[0][2 * k + i / 2][i % 2 * 2];
      left[i] = (uint32_t)to_float16(pair[1]) << 16 | to_float16(pair[0]);
    }
    UNROLL for (int n = 0; n < 2 * ceil_div32(a->outputs, 16); n += 2) {
      ldmatrix_transposed(right, v + k * 16 * pitch + n * CHUNK);
      mma(sums[0][n], left, right);
      mma(sums[0][n + 1], left, right + 2);
    }
  }
}

// `room` is the warp's own, for its weights.
INLINE void add_floats(const attention *a, accumulators sums, accumulators weights, const char *v,
                       float *room) {
  const int pitch = row_bytes(padded_chunks(a, a->outputs)), apart = a->tile_keys + 1;
  spill(weights, 1, a->tile_keys / FRAGMENT_COLUMNS, room, apart);
  warp_barrier();
  ROLLED for (int key = 0; key < a->tile_keys; key++) {
    const float *values = (const float *)(v + key * pitch);
    UNROLL for (int j = 0; j < 8 * ceil_div32(a->outputs, 16); j++) {
      sums[0][j / 4][j % 4] +=
          room[fragment_row(j % 4) * apart + key] * values[j / 4 * 8 + fragment_column(j % 4)];
    }
  }
}

INLINE void normalise(const attention *a, accumulators sums, softmax_state *s) {
  UNROLL for (int half = 0; half < 2; half++) {
    float total = s->total[half];
    UNROLL for (int lanes = 1; lanes < 4; lanes *= 2)
      total += from_lane(total, lanes);
    const float share = total == 0 && a->zero_masked_rows ? 0 : 1 / total;
    UNROLL for (int j = 0; j < 4 * ceil_div32(a->outputs, 16); j++) {
      sums[0][j / 2][2 * half + j % 2] *= share;
    }
  }
}

// Shared memory holds the queries, two stages of keys and values, and for floats each warp's room.
INLINE void attention_block(const attention *a, int block, const void *q, const void *k,
                            const void *v, const float *mask, epilogue_function epilogue,
                            const void *operands) {
  const int rows = a->warps * FRAGMENT_ROWS, first = block * rows;
  const int top = warp_index() * FRAGMENT_ROWS, columns = 16 * ceil_div32(a->outputs, 16);
  const int depth = padded_chunks(a, a->channels), key_bytes = a->tile_keys * row_bytes(depth);
  const int stage_bytes = key_bytes + a->tile_keys * row_bytes(padded_chunks(a, a->outputs));
  const int stop = a->causal ? min32(a->past + min32(first + rows, a->queries), a->keys) : a->keys;
  char *queries = shared_memory(), *stages = queries + rows * row_bytes(depth);
  float *room = (float *)(stages + 2 * stage_bytes) + top * (a->tile_keys + 1);

  accumulators sums, scores;
  clear(sums, 1, columns / FRAGMENT_COLUMNS);
  softmax_state state = {{-__builtin_inff(), -__builtin_inff()}, {0, 0}};
  load_rows(a, queries, q, a->q_pitch, a->channels, first, rows, a->queries);
  // Each turn starts to load one stage, and works on the other. The first has nothing to work on.
  ROLLED for (int next = 0, turn = 0; next < stop + a->tile_keys; next += a->tile_keys, turn ^= 1) {
    if (next < stop) {
      char *stage = stages + turn * stage_bytes;
      load_rows(a, stage, k, a->k_pitch, a->channels, next, a->tile_keys, stop);
      load_rows(a, stage + key_bytes, v, a->v_pitch, a->outputs, next, a->tile_keys, stop);
    }
    cp_async_commit();
    if (next > 0 && first + top < a->queries) {
      const char *stage = stages + (turn ^ 1) * stage_bytes;
      clear(scores, 1, a->tile_keys / FRAGMENT_COLUMNS);
      multiply(scores, 1, a->tile_keys / FRAGMENT_COLUMNS, queries + top * row_bytes(depth), stage,
               depth, a->halves);
      soften(a, scores, sums, &state, mask, first + top, next - a->tile_keys);
      if (a->halves) add_halves(a, sums, scores, stage + key_bytes);
      if (!a->halves) add_floats(a, sums, scores, stage + key_bytes, room);
    }
    cp_async_wait(0);
    barrier();
  }
  normalise(a, sums, &state);
  const int pitch = result_pitch(&a->epilogue, columns);
  spill(sums, 1, columns / FRAGMENT_COLUMNS, (float *)shared_memory() + top * pitch, pitch);
  barrier();
  const result_tile t = {rows, columns, first, 0, a->queries, a->outputs};
  finish(&a->epilogue, t, a->warps * WARP, epilogue, operands);
}
