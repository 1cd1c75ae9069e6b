// The microkernel for Arm's matrix instructions, which multiply two rows by two columns, each two
// words deep. So a panel holds two words of each output side by side, and the depth is even.
// It is for four lanes only.
//
// Until mmla_finish, the accumulators of two rows hold squares: the first has both rows' sums for
// the first two of its outputs, and the second has those for the other two.
#pragma once

#include "dots.h"
#include "tile.h"

#define FIRST_HALVES(lane) lane, lane + 1, LANES + lane, LANES + lane + 1
#define SECOND_HALVES(lane) lane + 2, lane + 3, LANES + lane + 2, LANES + lane + 3
INLINE bits first_halves(bits a, bits b) {
  return __builtin_shufflevector(a, b, EACH_QUAD(FIRST_HALVES));
}
INLINE bits second_halves(bits a, bits b) {
  return __builtin_shufflevector(a, b, EACH_QUAD(SECOND_HALVES));
}
#undef FIRST_HALVES
#undef SECOND_HALVES

// Two lanes of each, from `lane` on: the columns for two outputs, from two rows of their words.
INLINE bits words_in_turn(bits a, bits b, int lane) {
  return (bits){a[lane], b[lane], a[lane + 1], b[lane + 1]};
}

// The low or the high bytes of two rows of 16-bit integers.
INLINE bits bytes_of_shorts(bits first, bits second, bool high) {
  chars both;
  UNROLL for (int i = 0; i < 2 * LANES; i++) {
    both[i] = ((chars)first)[2 * i + high], both[2 * LANES + i] = ((chars)second)[2 * i + high];
  }
  return (bits)both;
}

// For the twins: one of the two words of the row, or of the column, that each lane multiplies.
INLINE bits row_words(bits rows, int word) {
  return (bits){rows[word], rows[word], rows[2 + word], rows[2 + word]};
}
INLINE bits column_words(bits columns, int word) {
  return (bits){columns[word], columns[2 + word], columns[word], columns[2 + word]};
}

// Unsigned rows times signed columns.
INLINE bits mmla_bytes(bits sums, bits rows, bits columns) {
#if LANES == 4 && defined(__ARM_FEATURE_MATMUL_INT8) && defined(__aarch64__)
  __asm__ volatile("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
#else
  UNROLL for (int i = 0; i < 2; i++) {
    sums = dot_bytes(sums, row_words(rows, i), column_words(columns, i));
  }
#endif
  return sums;
}

INLINE bits mmla_signed_bytes(bits sums, bits rows, bits columns) {
#if LANES == 4 && defined(__ARM_FEATURE_MATMUL_INT8) && defined(__aarch64__)
  __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
#else
  UNROLL for (int i = 0; i < 2; i++) {
    sums = dot_signed_bytes(sums, row_words(rows, i), column_words(columns, i));
  }
#endif
  return sums;
}

// The instruction rounds its sums to odd, so the twin may differ in the last bits.
INLINE vec mmla_bfloats(vec sums, bits rows, bits columns) {
#if LANES == 4 && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && defined(__aarch64__)
  __asm__ volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(rows), "w"(columns));
#else
  UNROLL for (int i = 0; i < 2; i++) {
    sums += dot_bfloats(splat(0), row_words(rows, i), column_words(columns, i));
  }
#endif
  return sums;
}

// A last row that has no partner is paired with zeros, once on each side. Its accumulator then
// holds its own four sums.
INLINE void mmla_step(bool are_bytes, tile *t, int rows, int vectors, const tile_rows *a, int64_t k,
                      const float *b) {
  bits pairs[MOST_ROWS + 1];
  UNROLL for (int m = 0; m < rows; m += 2) {
    bits row = load_two_words(a->start[m] + k);
    bool is_lone = m + 1 == rows;
    pairs[m] = is_lone ? row : first_halves(row, load_two_words(a->start[m + 1] + k));
    pairs[m + 1] = is_lone ? first_halves((bits){0}, row) : pairs[m];
  }
  UNROLL for (int i = 0; i < 2 * vectors; i++) {
    bits columns = load_words(b + i * LANES);
    UNROLL for (int m = 0; m < rows; m += 2) {
      vec *sums = &t->acc[min(m + i % 2, rows - 1)][i / 2];
      *sums = are_bytes ? (vec)mmla_bytes((bits)*sums, pairs[m + i % 2], columns)
                        : mmla_bfloats(*sums, pairs[m + i % 2], columns);
    }
  }
}

// As tile_accumulate, for words that lie side by side.
INLINE void mmla_accumulate(bool are_bytes, tile *t, int rows, int vectors, const tile_rows *a,
                            const float *b, int64_t b_pitch, int64_t depth, prefetcher *ahead) {
  ROLLED for (int64_t k = 0; k < depth; k += 2) {
    UNROLL for (int i = 0; i < 4; i++) {
      if (i < ahead->count) fetch_next(ahead);
    }
    mmla_step(are_bytes, t, rows, vectors, a, k, b + k * b_pitch);
  }
}

// Gives each row its own accumulators.
INLINE void mmla_finish(tile *t, int rows, int vectors) {
  UNROLL for (int m = 0; m + 1 < rows; m += 2) {
    UNROLL for (int n = 0; n < vectors; n++) {
      bits left = (bits)t->acc[m][n], right = (bits)t->acc[m + 1][n];
      t->acc[m][n] = (vec)first_halves(left, right);
      t->acc[m + 1][n] = (vec)second_halves(left, right);
    }
  }
}
