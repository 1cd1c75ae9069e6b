// The GEMM microkernels for types other than float32. What is broadcast is still one 32-bit word,
// and pitches still count words, so the kernels above it need not know what a word holds.
#pragma once

#include "dots.h"
#include "half_sums.h"
#include "int16.h"
#include "mmla.h"
#include "small_types.h"
#include "tile.h"

// What a word of the input holds, and what it is multiplied with.
typedef enum {
  FLOATS,
  HALF_WEIGHTS,     // a float, and a float16
  HALF_SUMS,        // two float16s on each side: see half_sums.h
  BFLOATS,          // two bfloat16s on each side
  BFLOAT_SQUARES,   // the same, two rows and two words at a time: see mmla.h
  SHORTS,           // two int16s on each side, or their scale: see int16.h
  BYTES,            // four unsigned bytes, and four signed ones
  BYTES_IN_PAIRS,   // the same, where no two neighbouring products can overflow 16 bits
  BYTES_IN_FOURS,   // the same, where that holds together with the next word's too
  SIGNED_BYTES,     // the same as BYTES, with 128 taken from each input
  BYTE_SQUARES,     // the same as BYTES, two rows and two words at a time
  SHORTS_BY_BYTES,  // two int16s, and two signed bytes
  NIBBLES,          // two int16s, and a byte with two signed nibbles, the low one first
  SWAPPED = 32,  // added to a kind of bytes: the weights are broadcast, and the inputs are vectors
} microkernel;

INLINE bool is_integer(microkernel kind) { return kind >= BYTES; }

INLINE bool sums_in_squares(microkernel kind) {
  return kind == BYTE_SQUARES || kind == BFLOAT_SQUARES;
}

INLINE bits word_weights(microkernel kind, const float *row, int vector) {
  if (kind == HALF_WEIGHTS) {
    return (bits)load_float16((const uint16_t *)(const void *)row + vector * LANES, 1, LANES);
  }
  if (kind == SHORTS_BY_BYTES) return widen_bytes((const char *)row + 2 * vector * LANES);
  if (kind == NIBBLES) {
    uint8_lanes raw = read_uint8((const uint8_t *)row + vector * LANES, 1, LANES);
    bits both = __builtin_convertvector(raw, bits);
    return (bits)((shorts)(both << 12 | both << 24) >> 12);
  }
  return load_words(row + vector * LANES);
}

INLINE vec word_product(microkernel kind, vec sums, bits broadcast, bits vector) {
  bits x = kind & SWAPPED ? vector : broadcast, weights = kind & SWAPPED ? broadcast : vector;
  switch (kind & ~SWAPPED) {
    case BFLOATS:
      return dot_bfloats(sums, x, weights);
    case BYTES:
      return (vec)dot_bytes((bits)sums, x, weights);
    case BYTES_IN_PAIRS:
    case BYTES_IN_FOURS: {
      bits more = (bits)sums + add_pairs(byte_pairs(x, weights));
      return (vec)(LANES == 8 ? in_order(more) : more);
    }
    case SIGNED_BYTES:
      return (vec)dot_signed_bytes((bits)sums, x ^ 0x80808080, weights);
    case SHORTS_BY_BYTES:
      return (vec)int16_product((bits)sums, x, weights);
    case NIBBLES:
      return (vec)dot_shorts((bits)sums, x, weights);
    default:
      return sums + (vec)x * (vec)weights;
  }
}

INLINE void word_step(microkernel kind, tile *t, int rows, int vectors, const tile_rows *a,
                      int64_t k, const float *b) {
  bits columns[MOST_VECTORS];
  UNROLL for (int n = 0; n < vectors; n++) { columns[n] = word_weights(kind, b, n); }
  UNROLL for (int m = 0; m < rows; m++) {
    const float *word = a->start[m] + k * a->pitch[m];
    bits x = kind == HALF_WEIGHTS ? (bits)splat(*word) : splat_word(word);
    UNROLL for (int n = 0; n < vectors; n++) {
      t->acc[m][n] = word_product(kind, t->acc[m][n], x, columns[n]);
    }
  }
}

INLINE shorts word_pairs(microkernel kind, bits broadcast, bits vector) {
  return kind & SWAPPED ? byte_pairs(vector, broadcast) : byte_pairs(broadcast, vector);
}

// Two words for three multiplications, where one at a time would take four.
INLINE void double_word_step(microkernel kind, tile *t, int rows, int vectors, const tile_rows *a,
                             int64_t k, const float *b, int64_t b_pitch) {
  bits first[MOST_VECTORS], second[MOST_VECTORS];
  UNROLL for (int n = 0; n < vectors; n++) {
    first[n] = load_words(b + n * LANES), second[n] = load_words(b + b_pitch + n * LANES);
  }
  UNROLL for (int m = 0; m < rows; m++) {
    bits x = splat_word(a->start[m] + k * a->pitch[m]);
    bits y = splat_word(a->start[m] + (k + 1) * a->pitch[m]);
    UNROLL for (int n = 0; n < vectors; n++) {
      bits fours = add_pairs(word_pairs(kind, x, first[n]) + word_pairs(kind, y, second[n]));
      t->acc[m][n] = (vec)((bits)t->acc[m][n] + fours);
    }
  }
}

// As tile_accumulate. BYTES_IN_FOURS needs an even depth.
INLINE void word_accumulate(microkernel kind, tile *t, int rows, int vectors, const tile_rows *a,
                            const float *b, int64_t b_pitch, int64_t depth, prefetcher *ahead) {
  if (kind == FLOATS) {
    tile_accumulate(t, rows, vectors, a, b, b_pitch, depth, ahead);
    return;
  }
  if (kind == SHORTS) {
    int16_accumulate(t, rows, vectors, a, b, b_pitch, depth, ahead);
    return;
  }
  if (kind == HALF_SUMS) {
    half_accumulate(t, rows, vectors, a, b, b_pitch, depth, ahead);
    return;
  }
  if (sums_in_squares(kind)) {
    mmla_accumulate(is_integer(kind), t, rows, vectors, a, b, b_pitch, depth, ahead);
    return;
  }
  int words = (kind & ~SWAPPED) == BYTES_IN_FOURS ? 2 : 1;
  if (TAKES_SINGLE_STEPS) {
    tile_rows next = *a;
    walk_rows(&next, rows, 0), b = opaque(b);
    ROLLED for (int32_t left = (int32_t)depth; left > 0; left -= words) {
      if (words == 2) double_word_step(kind, t, rows, vectors, &next, 0, b, b_pitch);
      if (words == 1) word_step(kind, t, rows, vectors, &next, 0, b);
      walk_rows(&next, rows, words), b = opaque(b + words * b_pitch);
    }
    return;
  }
  int64_t k = 0;
  ROLLED for (; k + 2 <= depth; k += 2) {
    UNROLL for (int i = 0; i < 4; i++) {
      if (i < ahead->count) fetch_next(ahead);
    }
    if (words == 2) {
      double_word_step(kind, t, rows, vectors, a, k, b + k * b_pitch, b_pitch);
    } else {
      word_step(kind, t, rows, vectors, a, k, b + k * b_pitch);
      word_step(kind, t, rows, vectors, a, k + 1, b + (k + 1) * b_pitch);
    }
  }
  if (depth % 2) word_step(kind, t, rows, vectors, a, k, b + k * b_pitch);
}

INLINE vec accumulated_floats(microkernel kind, vec sums) {
  return is_integer(kind) ? __builtin_convertvector((mask)sums, vec) : sums;
}
