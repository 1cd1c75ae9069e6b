// Block-quantised GEMM: weights have 4 or 8 bits, and a bfloat16 scale for each GROUP of inputs.
//
// A panel is `vectors * LANES` outputs, in strips that lie one after another. For each group a
// strip holds its outputs' scales, and then rows with an entry for each output. With 4 bits, entry
// j has inputs 4j.. in the low nibbles of its four bytes and 16 + 4j.. in the high ones, plus 8.
// With 8 bits, it has inputs 2j and 2j + 1.
//
// Each task rounds its rows of the input to 8 or 16 bits, unless the task before it left them in
// scratch. So sums within a group are of integers, and rounding needs no step of its own.
#pragma once

#include "dots.h"
#include "mmla.h"
#include "small_types.h"
#include "tile.h"
#include "vector_math.h"
#include "window.h"

enum { MOST_STREAMS = 2, PREFETCH_BYTES = 1024, SQUARE_ROWS = GROUP / 4 + 1 };

typedef struct {
  int64_t pixels, pitch, channels, outputs;
  int bits;
  float input_limit;                // each group of a row is scaled to fill it
  bool unsigned_dots, signed_dots;  // whether one instruction sums four products of bytes
  bool squares;  // whether a panel that is unpacked goes through mmla.h; `rows` is then even
  int rows, vectors;
  int strip;                           // its outputs
  int64_t block_pixels, block_panels;  // one task's
  bool unpacks;                        // whether a panel is widened once, in scratch
  int streams;                         // if not, how many panels are read at once
} block_quantised;

// One group of one row. The integers follow it.
typedef struct {
  float scale;
  int32_t offset;  // undoes the 8 that each nibble has too much
} group_head;

INLINE int64_t input_words(const block_quantised *g) { return 2 * g->bits; }
INLINE int64_t input_bytes(const block_quantised *g) { return 8 + 4 * input_words(g); }
INLINE int64_t strip_count(const block_quantised *g) { return g->vectors * LANES / g->strip; }
INLINE int64_t group_bytes(const block_quantised *g) { return g->strip * (2 + 4 * g->bits); }
INLINE int64_t strip_bytes(const block_quantised *g) {
  return ceil_div(g->channels, GROUP) * group_bytes(g);
}

INLINE vec larger_size(vec a, vec b) { return vec_where((mask)a > (mask)b, a, b); }

// A NaN or an infinity ends up in the scale, and so in every sum.
INLINE void round_group(const block_quantised *g, char *to, const float *x, int64_t count) {
  vec values[GROUP / LANES], top = {0}, total = {0};
  UNROLL for (int i = 0; i < GROUP / LANES; i++) {
    values[i] = count > i * LANES ? load_lanes(x + i * LANES, count - i * LANES) : splat(0);
    top = larger_size(top, vec_abs(values[i]));
  }
  float limit = g->input_limit, size = across_lanes(top, larger_size);
  float factor = size > 0x1p-100f ? limit / size : 0;
  UNROLL for (int i = 0; i < GROUP / LANES; i++) {
    vec scaled = values[i] * factor;
    vec whole = (scaled + INTEGER_ROUNDER) - INTEGER_ROUNDER;
    total += whole;
    if (g->bits == 4) {
      store_int8((int8_t *)to + sizeof(group_head) + i * LANES, 1, whole, LANES);
    } else {
      store_int16((int16_t *)(void *)(to + sizeof(group_head)) + i * LANES, 1, whole, LANES);
    }
  }
  uint32_t sum = bits_of(across_lanes(total, vec_add) + INTEGER_ROUNDER) - bits_of(INTEGER_ROUNDER);
  group_head head = {size * (1 / limit), g->bits == 4 ? (int32_t)(0u - 8 * sum) : 0};
  __builtin_memcpy(to, &head, sizeof head);
}

// Scratch holds [tile][group][row].
INLINE void round_row(const block_quantised *g, char *to, int64_t row, const float *from) {
  int64_t groups = ceil_div(g->channels, GROUP), pitch = g->rows * input_bytes(g);
  char *place = to + row / g->rows * groups * pitch + row % g->rows * input_bytes(g);
  ROLLED for (int64_t i = 0; i < g->channels / GROUP; i++, place += pitch, from += GROUP) {
    round_group(g, place, from, GROUP);
  }
  if (g->channels % GROUP) round_group(g, place, from, g->channels % GROUP);
}

// A last tile that is not full repeats its last row.
INLINE void round_rows(const block_quantised *g, char *to, const float *x, int64_t count) {
  ROLLED for (int64_t row = 0; row < ceil_div(count, g->rows) * g->rows; row++) {
    round_row(g, to, row, x + min(row, count - 1) * g->pitch);
  }
}

// A vector's part of a row of entries. `group` lies in the panel's first strip.
INLINE const void *entries_at(const block_quantised *g, const char *group, int64_t row_start,
                              int entry_bytes, int vector) {
  int64_t output = vector * LANES;
  return group + output / g->strip * strip_bytes(g) + row_start * g->strip +
         output % g->strip * entry_bytes;
}

// Row `word` of a group as it is multiplied; one past the last is the scales.
INLINE bits unpack(const block_quantised *g, const char *group, int word, int vector) {
  if (word == input_words(g)) {
    return (bits)load_bfloat16(entries_at(g, group, 0, 2, vector), 1, LANES);
  }
  if (g->bits == 4) {
    bits both = load_words(entries_at(g, group, 2 + word % 4 * 4, 4, vector));
    return (word < 4 ? both : both >> 4) & 0x0f0f0f0f;
  }
  return widen_bytes(entries_at(g, group, 2 + word * 2, 2, vector));
}

INLINE bits weights_at(const block_quantised *g, const char *panel, int64_t group, int word,
                       int vector) {
  if (!g->unpacks) return unpack(g, panel + group * group_bytes(g), word, vector);
  int64_t row = group * (input_words(g) + 1) + word;
  return load_words(panel + (row * g->vectors + vector) * 4 * LANES);
}

INLINE void unpack_panel(const block_quantised *g, float *to, const char *panel) {
  ROLLED for (int64_t i = 0; i < ceil_div(g->channels, GROUP); i++, panel += group_bytes(g)) {
    UNROLL for (int word = 0; word <= input_words(g); word++) {
      UNROLL for (int n = 0; n < g->vectors; n++, to += LANES) {
        store(to, (vec)unpack(g, panel, word, n));
      }
    }
  }
}

// Four of a group's weights for each output, as signed bytes.
INLINE bits signed_word(const block_quantised *g, const char *group, int word, int vector) {
  if (g->bits == 4) return (bits)((chars)unpack(g, group, word, vector) - 8);
  const uint16_t *first = entries_at(g, group, 2 + word * 4, 2, vector);
  bits low = __builtin_convertvector(read_uint16(first, 1, LANES), bits);
  bits high = __builtin_convertvector(read_uint16(first + g->strip, 1, LANES), bits);
  return low | high << 16;
}

// A group becomes SQUARE_ROWS rows: the columns for mmla.h, and then the scales.
INLINE void unpack_squares(const block_quantised *g, float *to, const char *panel) {
  int64_t width = g->vectors * LANES;
  ROLLED for (int64_t i = 0; i < ceil_div(g->channels, GROUP); i++) {
    UNROLL for (int n = 0; n < g->vectors; n++) {
      UNROLL for (int word = 0; word < GROUP / 4; word += 2) {
        bits first = signed_word(g, panel, word, n), second = signed_word(g, panel, word + 1, n);
        store(to + word * width + 2 * n * LANES, (vec)words_in_turn(first, second, 0));
        store(to + word * width + (2 * n + 1) * LANES, (vec)words_in_turn(first, second, 2));
      }
      store(to + GROUP / 4 * width + n * LANES, (vec)unpack(g, panel, (int)input_words(g), n));
    }
    panel += group_bytes(g), to += SQUARE_ROWS * width;
  }
}

// Eight inputs of each of two rows. Of 16-bit ones, it takes the high bytes or the low.
INLINE bits row_pair(const block_quantised *g, const char *x, int step, bool high) {
  const char *first = x + sizeof(group_head), *second = first + input_bytes(g);
  int64_t at = 16 * (g->bits == 4 ? step / 2 : step);
  bits a = load_words(first + at), b = load_words(second + at);
  if (g->bits == 8) return bytes_of_shorts(a, b, high);
  return step % 2 ? second_halves(a, b) : first_halves(a, b);
}

// As multiply_group, with the same sums, but `t` holds squares.
INLINE void multiply_squares(const block_quantised *g, tile *t, const char *x, const float *group) {
  int64_t width = g->vectors * LANES;
  bits sums[MOST_ROWS][MOST_VECTORS];
  UNROLL for (int turn = 0; turn < g->bits; turn++) {
    bool is_low = turn >= GROUP / 8;
    int step = turn % (GROUP / 8);
    bits pairs[MOST_ROWS];
    UNROLL for (int m = 0; m < g->rows; m += 2) {
      pairs[m] = row_pair(g, x + m * input_bytes(g), step, !is_low);
    }
    UNROLL for (int i = 0; i < 2 * g->vectors; i++) {
      bits columns = load_words(group + 2 * step * width + i * LANES);
      UNROLL for (int m = 0; m < g->rows; m += 2) {
        bits *sum = &sums[m + i % 2][i / 2];
        if (step == 0) *sum = is_low ? *sum << 8 : (bits){0};
        *sum = is_low ? mmla_bytes(*sum, pairs[m], columns)
                      : mmla_signed_bytes(*sum, pairs[m], columns);
      }
    }
    __asm__ volatile("" : : : "memory");  // or operands that come again would be kept, and spill
  }
  UNROLL for (int m = 0; m < g->rows; m += 2) {
    const char *head = x + m * input_bytes(g);
    vec by_row = (vec)first_halves(splat_word(head), splat_word(head + input_bytes(g)));
    UNROLL for (int i = 0; i < 2 * g->vectors; i++) {
      bits two = load_two_words(group + GROUP / 4 * width + 2 * i);
      vec scales = (vec)first_halves(two, two) * by_row;
      t->acc[m + i % 2][i / 2] +=
          __builtin_convertvector((mask)sums[m + i % 2][i / 2], vec) * scales;
    }
  }
}

// Eight pairs of a nibble and a byte fit 16 bits, so those are widened only once for each group.
INLINE bits block_product(const block_quantised *g, bits sums, bits x, bits weights) {
  if (g->bits == 8) return dot_shorts(sums, x, weights);
  if (g->unsigned_dots) return dot_bytes(sums, weights, x);
  if (g->signed_dots) return dot_signed_bytes(sums, weights, x);
  return (bits)((shorts)sums + byte_pairs(weights, x));
}

INLINE void multiply_group(const block_quantised *g, tile *t, const char *x, const char *panel,
                           int64_t group) {
  bits sums[MOST_ROWS][MOST_VECTORS], columns[MOST_VECTORS];
  UNROLL for (int i = 0; i < input_words(g); i++) {
    int word = g->bits == 4 ? i / 2 + i % 2 * 4 : i;
    UNROLL for (int n = 0; n < g->vectors; n++) {
      columns[n] = weights_at(g, panel, group, word, n);
    }
    UNROLL for (int m = 0; m < g->rows; m++) {
      bits element = splat_word(x + m * input_bytes(g) + sizeof(group_head) + 4 * word);
      UNROLL for (int n = 0; n < g->vectors; n++) {
        sums[m][n] = in_order(block_product(g, i ? sums[m][n] : (bits){0}, element, columns[n]));
      }
    }
  }
  UNROLL for (int m = 0; m < g->rows; m++) {
    const char *head = x + m * input_bytes(g);
    UNROLL for (int n = 0; n < g->vectors; n++) {
      bits whole = sums[m][n];
      if (g->bits == 4 && !g->unsigned_dots && !g->signed_dots) whole = add_pairs((shorts)whole);
      if (g->bits == 4) whole += splat_word(head + sizeof(float));
      vec scales = (vec)weights_at(g, panel, group, (int)input_words(g), n) * (vec)splat_word(head);
      t->acc[m][n] += __builtin_convertvector((mask)whole, vec) * scales;
    }
  }
}

typedef struct {
  const char *weights;
  char *rounded;
  float *unpacked;
  const void *operands;
  int64_t first, count;  // of its rows
} task_rows;

INLINE int64_t panel_count(const block_quantised *g) {
  return ceil_div(g->outputs, g->vectors * LANES);
}

INLINE const char *panel_at(const block_quantised *g, const task_rows *b, int64_t panel) {
  return b->weights + panel * strip_count(g) * strip_bytes(g);
}

INLINE void epilogue_rows(const block_quantised *g, const task_rows *b, const vec sums[],
                          int64_t row, int64_t channel, int64_t lanes, epilogue_fn epilogue) {
  if (row + g->rows <= b->count) {
    epilogue(b->operands, sums, g->rows, 0, b->first + row, channel, lanes);
    return;
  }
  ROLLED for (int64_t m = 0; g->rows > 1 && m < b->count - row; m++) {
    epilogue(b->operands, &sums[m], 1, 0, b->first + row + m, channel, lanes);
  }
}

INLINE void block_epilogue(const block_quantised *g, const task_rows *b, const tile *t, int64_t row,
                           int64_t panel, epilogue_fn epilogue) {
  UNROLL for (int n = 0; n < g->vectors; n++) {
    int64_t channel = (panel * g->vectors + n) * LANES;
    vec sums[MOST_ROWS];
    UNROLL for (int m = 0; m < g->rows; m++) { sums[m] = t->acc[m][n]; }
    if (g->outputs % (g->vectors * LANES) == 0 || channel + LANES <= g->outputs) {
      epilogue_rows(g, b, sums, row, channel, LANES, epilogue);
    } else if (g->outputs % LANES && channel < g->outputs) {
      epilogue_rows(g, b, sums, row, channel, g->outputs % LANES, epilogue);
    }
  }
}

// Weights that serve many rows are widened once, while the next panel is fetched.
INLINE void multiply_panel(const block_quantised *g, const task_rows *b, int64_t panel,
                           epilogue_fn epilogue) {
  int64_t groups = ceil_div(g->channels, GROUP);
  uintptr_t ahead = (uintptr_t)panel_at(g, b, panel + 1);
  if (g->squares) {
    unpack_squares(g, b->unpacked, panel_at(g, b, panel));
  } else {
    unpack_panel(g, b->unpacked, panel_at(g, b, panel));
  }
  ROLLED for (int64_t row = 0; row < b->count; row += g->rows) {
    const char *x = b->rounded + row * groups * input_bytes(g);
    tile t;
    tile_clear(&t, g->rows, g->vectors);
    ROLLED for (int64_t i = 0; i < groups; i++, x += g->rows * input_bytes(g)) {
      UNROLL for (int line = 0; line < g->bits / 4; line++, ahead += 64) {
        __builtin_prefetch((const void *)ahead, 0, 2);
      }
      if (g->squares) {
        multiply_squares(g, &t, x, b->unpacked + i * SQUARE_ROWS * g->vectors * LANES);
      } else {
        multiply_group(g, &t, x, (const char *)b->unpacked, i);
      }
      __asm__("" : "+m"(t));  // the registers are for the integers
    }
    if (g->squares) mmla_finish(&t, g->rows, g->vectors);
    block_epilogue(g, b, &t, row, panel, epilogue);
  }
}

// Past its end, a strip goes on in the same strip of the next panel.
INLINE void prefetch_strips(const block_quantised *g, const char *panel, int64_t group) {
  int64_t place = group * group_bytes(g) + min(strip_count(g), 2) * PREFETCH_BYTES;
  if (place >= strip_bytes(g)) place += (strip_count(g) - 1) * strip_bytes(g);
  UNROLL for (int64_t strip = 0; strip < strip_count(g); strip++, place += strip_bytes(g)) {
    UNROLL for (int64_t line = 0; line < group_bytes(g); line += 64) {
      __builtin_prefetch((const void *)((uintptr_t)panel + (uintptr_t)(place + line)), 0, 3);
    }
  }
}

// Weights that serve few rows wait for memory, which delivers most when it has several streams.
INLINE void multiply_streams(const block_quantised *g, const task_rows *b, int64_t panel,
                             int64_t apart, epilogue_fn epilogue) {
  int64_t groups = ceil_div(g->channels, GROUP), last = panel_count(g) - 1;
  ROLLED for (int64_t row = 0; row < b->count; row += g->rows) {
    const char *x = b->rounded + row * groups * input_bytes(g);
    tile t[MOST_STREAMS];
    UNROLL for (int s = 0; s < g->streams; s++) { tile_clear(&t[s], g->rows, g->vectors); }
    ROLLED for (int64_t i = 0; i < groups; i++, x += g->rows * input_bytes(g)) {
      UNROLL for (int s = 0; s < g->streams; s++) {
        const char *packed = panel_at(g, b, min(panel + s * apart, last));
        prefetch_strips(g, packed, i);
        multiply_group(g, &t[s], x, packed, i);
      }
    }
    UNROLL for (int s = 0; s < g->streams; s++) {
      if (panel + s * apart <= last) block_epilogue(g, b, &t[s], row, panel + s * apart, epilogue);
    }
  }
}

INLINE void block_quantised_task(const block_quantised *g, const float *x, const void *weights,
                                 float *scratch, int64_t previous, int64_t task,
                                 epilogue_fn epilogue, const void *operands) {
  int64_t apart = ceil_div(panel_count(g), g->streams), blocks = ceil_div(apart, g->block_panels);
  int64_t unpacked = ceil_div(g->channels, GROUP) * (input_words(g) + 1) * g->vectors * LANES;
  int64_t first = task / blocks * g->block_pixels;
  task_rows b = {.weights = weights,
                 .rounded = (char *)(scratch + (g->unpacks ? unpacked : 0)),
                 .unpacked = scratch,
                 .operands = operands,
                 .first = first,
                 .count = min(g->pixels - first, g->block_pixels)};
  if (previous < 0 || previous / blocks != task / blocks) {
    round_rows(g, b.rounded, x + first * g->pitch, b.count);
  }
  int64_t panel = task % blocks * g->block_panels, end = min(panel + g->block_panels, apart);
  ROLLED for (; panel < end; panel++) {
    if (g->unpacks) {
      multiply_panel(g, &b, panel, epilogue);
    } else {
      multiply_streams(g, &b, panel, apart, epilogue);
    }
  }
}
