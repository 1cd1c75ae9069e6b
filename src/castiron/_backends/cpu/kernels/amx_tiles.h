// AMX's instructions, each beside its plain twin. There are eight tiles, numbered by literals, and
// here each is always 16 rows of 16 words. `t` holds the twin's.
#pragma once

#include "dots.h"

enum { AMX_SIDE = 16, AMX_TILE_WORDS = AMX_SIDE * AMX_SIDE };

#if defined(__AMX_TILE__) || defined(__AMXTILE__)  // the second is from older clangs

typedef char amx_tiles;

// Any other code on this thread may have changed the shapes. Reading them is much faster than
// setting them.
INLINE void amx_configure(amx_tiles *t) {
  typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes;
  static const shapes wanted = {.palette = 1,
                                .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
  uint64_t found[8], words[8], differences = 0;
  __asm__ volatile("sttilecfg %0" : "=m"(found));
  __builtin_memcpy(words, &wanted, sizeof words);
  UNROLL for (int i = 0; i < 8; i++) { differences |= found[i] ^ words[i]; }
  if (differences) __asm__ volatile("ldtilecfg %0" : : "m"(wanted));
}

#define AMX_MOVE(text, place, pitch) \
  __asm__ volatile(text : : "r"(place), "r"(4 * (int64_t)(pitch)) : "memory")
#define AMX_LOAD(t, n, from, pitch) AMX_MOVE("tileloadd (%0,%1), %%tmm" #n, from, pitch)
#define AMX_STREAM(t, n, from, pitch) AMX_MOVE("tileloaddt1 (%0,%1), %%tmm" #n, from, pitch)
#define AMX_STORE(t, n, to) AMX_MOVE("tilestored %%tmm" #n ", (%0,%1)", to, AMX_SIDE)
#define AMX_ZERO(t, n) __asm__ volatile("tilezero %%tmm" #n : :)
#define AMX_DOT(name, c, a, b) __asm__ volatile(name " %%tmm" #b ", %%tmm" #a ", %%tmm" #c : :)
#define AMX_DOT_BYTES(t, c, a, b) AMX_DOT("tdpbusd", c, a, b)
#define AMX_DOT_BFLOATS(t, c, a, b) AMX_DOT("tdpbf16ps", c, a, b)

#else

typedef float amx_tiles[8][AMX_TILE_WORDS];

INLINE void amx_configure(amx_tiles *t) {}

INLINE void twin_load(float *tile, const float *from, int64_t pitch) {
  ROLLED for (int m = 0; m < AMX_SIDE; m++) {
    __builtin_memcpy(tile + m * AMX_SIDE, from + m * pitch, 4 * AMX_SIDE);
  }
}

NOINLINE __attribute__((unused)) void twin_dot_bytes(float *c, const float *a, const float *b) {
  ROLLED for (int i = 0; i < AMX_TILE_WORDS; i += LANES) {
    const float *row = a + i / AMX_SIDE * AMX_SIDE, *columns = b + i % AMX_SIDE;
    bits sums = load_words(c + i);
    UNROLL for (int k = 0; k < AMX_SIDE; k++) {
      sums = dot_bytes(sums, splat_word(row + k), load_words(columns + k * AMX_SIDE));
    }
    store(c + i, (vec)sums);
  }
}

// The low halves of the words are summed apart from the high ones, as the instruction does.
NOINLINE __attribute__((unused)) void twin_dot_bfloats(float *c, const float *a, const float *b) {
  ROLLED for (int i = 0; i < AMX_TILE_WORDS; i += LANES) {
    const float *row = a + i / AMX_SIDE * AMX_SIDE, *columns = b + i % AMX_SIDE;
    vec low = {0}, high = {0};
    UNROLL for (int k = 0; k < AMX_SIDE; k++) {
      bits x = splat_word(row + k), y = load_words(columns + k * AMX_SIDE);
      low += (vec)(x << 16) * (vec)(y << 16);
      high += (vec)(x & 0xffff0000) * (vec)(y & 0xffff0000);
    }
    store(c + i, load(c + i) + (low + high));
  }
}

#define AMX_LOAD(t, n, from, pitch) twin_load((*t)[n], from, pitch)
#define AMX_STREAM AMX_LOAD
#define AMX_STORE(t, n, to) __builtin_memcpy(to, (*t)[n], 4 * AMX_TILE_WORDS)
#define AMX_ZERO(t, n) __builtin_memset((*t)[n], 0, 4 * AMX_TILE_WORDS)
#define AMX_DOT_BYTES(t, c, a, b) twin_dot_bytes((*t)[c], (*t)[a], (*t)[b])
#define AMX_DOT_BFLOATS(t, c, a, b) twin_dot_bfloats((*t)[c], (*t)[a], (*t)[b])

#endif
