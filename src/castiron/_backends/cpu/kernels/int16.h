// The microkernel for rows of 16-bit integers that have a scale for each part of their depth.
//
// On both sides, a part is up to INT16_PART / 2 words with two integers each, and then a word with
// their float scale. Zeros fill the last part to a whole turn of the loop. The scales are such that
// no part's sum overflows.
#pragma once

#include "dots.h"
#include "tile.h"

enum { INT16_TURN = 4, INT16_PART_WORDS = INT16_PART / 2 };

INLINE bits int16_product(bits sums, bits a, bits b) {
#if (LANES == 8 && defined(__AVX2__) && !defined(__AVXVNNI__)) || \
    (LANES == 16 && defined(__AVX512BW__) && !defined(__AVX512VNNI__))
  // As one statement, or the compiler would gather the products first, and spill.
  bits pairs;
  __asm__("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(a), "v"(b));
  return sums;
#else
  return dot_shorts(sums, a, b);
#endif
}

INLINE void int16_step(tile *t, int rows, int vectors, const tile_rows *a, int64_t k,
                       const float *b) {
  bits columns[MOST_VECTORS];
  UNROLL for (int n = 0; n < vectors; n++) { columns[n] = load_words(b + n * LANES); }
  UNROLL for (int m = 0; m < rows; m++) {
    bits x = splat_word(a->start[m] + k);
    UNROLL for (int n = 0; n < vectors; n++) {
      t->acc[m][n] = (vec)int16_product((bits)t->acc[m][n], x, columns[n]);
    }
  }
}

// Hides where a pointer came from. Or the compiler would give each address in a short loop a
// register of its own, and spill them.
INLINE const float *in_register(const float *pointer) {
  __asm__("" : "+r"(pointer));
  return pointer;
}

INLINE void step_rows(tile_rows *a, int rows, int64_t words) {
  bool is_even = __builtin_constant_p(a->apart) && a->apart;
  UNROLL for (int m = 0; m < rows; m++) {
    a->start[m] = is_even && m ? a->start[0] + m * a->apart : in_register(a->start[m] + words);
  }
}

// Adds the products of the words from `first` to `end`, which are whole turns apart.
INLINE void int16_turns(tile *t, int rows, int vectors, const tile_rows *a, const float *b,
                        int64_t b_pitch, int64_t first, int64_t end, prefetcher *ahead) {
  tile_rows next = *a;
  step_rows(&next, rows, first), b += first * b_pitch;
  ROLLED for (int64_t k = first; k < end; k += INT16_TURN) {
    UNROLL for (int i = 0; i < INT16_TURN; i++) {
      if (i < ahead->count) fetch_next(ahead);
      pull_into_l1(b + i * b_pitch, b_pitch, vectors);
      int16_step(t, rows, vectors, &next, i, b + i * b_pitch);
    }
    step_rows(&next, rows, INT16_TURN), b = in_register(b + INT16_TURN * b_pitch);
  }
}

// As tile_accumulate, for one whole row of `depth` words that lie side by side.
INLINE void int16_accumulate(tile *t, int rows, int vectors, const tile_rows *a, const float *b,
                             int64_t b_pitch, int64_t depth, prefetcher *ahead) {
  ROLLED for (int64_t first = 0; first < depth; first += INT16_PART_WORDS + 1) {
    int64_t end = min(first + INT16_PART_WORDS, depth - 1);
    tile part;
    tile_clear(&part, rows, vectors);
    int16_turns(&part, rows, vectors, a, b, b_pitch, first, end, ahead);
    UNROLL for (int n = 0; n < vectors; n++) {
      vec scales = (vec)load_words(b + end * b_pitch + n * LANES);
      UNROLL for (int m = 0; m < rows; m++) {
        vec sums = __builtin_convertvector((mask)part.acc[m][n], vec) * scales;
        t->acc[m][n] += sums * splat(a->start[m][end]);
      }
    }
  }
}
