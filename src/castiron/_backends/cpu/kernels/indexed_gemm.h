// GEMM in which each row chooses its weights, as in a mixture of experts.
//
// A task has one expert and some of its panels. It collects that expert's rows a block at a time,
// so no step sorts them, and an expert that no row chose is never read. A row's sums do not depend
// on the other rows.
//
// A panel of floats or halves is [input][vectors * LANES]. One of integers is block_quantised.h's.
// Scratch holds a block's row numbers, a panel that has been widened, and the rounded rows.
#pragma once

#include "block_quantised.h"

enum { MOST_COLLECTED = 96, MOST_LONE_ROWS = 2 };

typedef enum { OF_FLOAT32, OF_FLOAT16, OF_BFLOAT16, OF_BLOCKS } expert_format;

typedef struct {
  block_quantised each;  // expert's product. `pixels` counts the rows of all.
  int64_t experts, expert_bytes, result_pitch;
  int64_t widened_floats;  // in scratch
  expert_format format;
} indexed_gemm;

typedef struct {
  const int32_t *rows;
  float *result;
  int64_t pitch;
} scattered_rows;

INLINE void store_routed_rows(const void *operands, const vec sums[], int count, int64_t group,
                              int64_t first, int64_t channel, int64_t lanes) {
  const scattered_rows *to = operands;
  UNROLL for (int i = 0; i < count; i++) {
    store_lanes(to->result + to->rows[first + i] * to->pitch + channel, sums[i], lanes);
  }
}

// As round_rows, for rows that lie anywhere.
INLINE void round_collected(const block_quantised *g, const task_rows *b, const float *x,
                            const int32_t *rows) {
  int64_t groups = ceil_div(g->channels, GROUP), pitch = g->rows * input_bytes(g);
  ROLLED for (int64_t row = 0; row < ceil_div(b->count, g->rows) * g->rows; row++) {
    const float *from = x + rows[min(row, b->count - 1)] * g->pitch;
    char *place = b->rounded + row / g->rows * groups * pitch + row % g->rows * input_bytes(g);
    ROLLED for (int64_t i = 0; i < g->channels / GROUP; i++, place += pitch, from += GROUP) {
      round_group(g, place, from, GROUP);
    }
    if (g->channels % GROUP) round_group(g, place, from, g->channels % GROUP);
  }
}

INLINE int64_t float_bytes(expert_format format) { return format == OF_FLOAT32 ? 4 : 2; }

INLINE const char *float_panel(const block_quantised *g, expert_format format, const task_rows *b,
                               int64_t panel) {
  return b->weights + panel * g->channels * g->vectors * LANES * float_bytes(format);
}

INLINE vec weight_vector(expert_format format, const char *panel, int64_t number) {
  const void *at = panel + number * LANES * float_bytes(format);
  if (format == OF_FLOAT32) return load(at);
  return format == OF_FLOAT16 ? load_float16(at, 1, LANES) : load_bfloat16(at, 1, LANES);
}

// As multiply_streams, for one row at a time.
INLINE void stream_floats(const block_quantised *g, expert_format format, const task_rows *b,
                          const float *x, const int32_t *rows, int64_t panel, int64_t apart) {
  int64_t last = panel_count(g) - 1, row_bytes = g->vectors * LANES * float_bytes(format);
  ROLLED for (int64_t row = 0; row < b->count; row++) {
    const float *from = x + rows[row] * g->pitch;
    tile t[MOST_STREAMS];
    UNROLL for (int s = 0; s < g->streams; s++) { tile_clear(&t[s], 1, g->vectors); }
    ROLLED for (int64_t k = 0; k < g->channels; k++) {
      UNROLL for (int s = 0; s < g->streams; s++) {
        const char *packed = float_panel(g, format, b, min(panel + s * apart, last));
        UNROLL for (int64_t line = 0; line < row_bytes; line += 64) {
          uintptr_t ahead = (uintptr_t)(k * row_bytes + line + PREFETCH_BYTES);
          __builtin_prefetch((const void *)((uintptr_t)packed + ahead), 0, 3);
        }
        UNROLL for (int n = 0; n < g->vectors; n++) {
          t[s].acc[0][n] += splat(from[k]) * weight_vector(format, packed, k * g->vectors + n);
        }
      }
    }
    UNROLL for (int s = 0; s < g->streams; s++) {
      if (panel + s * apart <= last) {
        block_epilogue(g, b, &t[s], row, panel + s * apart, store_routed_rows);
      }
    }
  }
}

// As multiply_panel. A last tile that is not full repeats its last row.
INLINE void multiply_floats(const block_quantised *g, expert_format format, const task_rows *b,
                            const float *x, const int32_t *rows, int64_t panel) {
  const char *packed = float_panel(g, format, b, panel);
  const float *floats = format == OF_FLOAT32 ? (const void *)packed : b->unpacked;
  ROLLED for (int64_t i = 0; format != OF_FLOAT32 && i < g->channels * g->vectors; i++) {
    store(b->unpacked + i * LANES, weight_vector(format, packed, i));
  }
  // The next panel arrives over all of this one's tiles.
  int64_t share = 4 * g->vectors * LANES * float_bytes(format) / ceil_div(b->count, g->rows);
  prefetcher ahead = {(uintptr_t)float_panel(g, format, b, panel + 1), 2, min(share / 2, 64)};
  ROLLED for (int64_t row = 0; row < b->count; row += g->rows) {
    tile_rows a = {.apart = 0};
    UNROLL for (int m = 0; m < g->rows; m++) {
      a.start[m] = x + rows[min(row + m, b->count - 1)] * g->pitch, a.pitch[m] = 1;
    }
    tile t;
    tile_clear(&t, g->rows, g->vectors);
    tile_accumulate(&t, g->rows, g->vectors, &a, floats, g->vectors * LANES, g->channels, &ahead);
    block_epilogue(g, b, &t, row, panel, store_routed_rows);
  }
}

INLINE void multiply_collected(const block_quantised *g, expert_format format, const task_rows *b,
                               const float *x, const int32_t *rows, bool is_rounded, int64_t part) {
  if (format == OF_BLOCKS && !is_rounded) round_collected(g, b, x, rows);
  int64_t apart = ceil_div(panel_count(g), g->streams);
  int64_t panel = part * g->block_panels, end = min(panel + g->block_panels, apart);
  ROLLED for (; panel < end; panel++) {
    if (format == OF_BLOCKS && g->unpacks) {
      multiply_panel(g, b, panel, store_routed_rows);
    } else if (format == OF_BLOCKS) {
      multiply_streams(g, b, panel, apart, store_routed_rows);
    } else if (g->unpacks) {
      multiply_floats(g, format, b, x, rows, panel);
    } else {
      stream_floats(g, format, b, x, rows, panel, apart);
    }
  }
}

// With fewer rows than experts, a slot is a row, and stands for its expert if no earlier row does.
INLINE int64_t expert_of(const indexed_gemm *e, const int32_t *experts, int64_t slot) {
  if (e->each.pixels >= e->experts) return slot;
  ROLLED for (int64_t row = 0; row < slot; row++) {
    if (experts[row] == experts[slot]) return -1;
  }
  return experts[slot];
}

INLINE void indexed_gemm_task(const indexed_gemm *e, const float *x, const void *weights,
                              const int32_t *experts, float *result, float *scratch,
                              int64_t previous, int64_t task) {
  const block_quantised *g = &e->each;
  block_quantised lone = *g;
  lone.rows = 1, lone.unpacks = false;
  int64_t parts = ceil_div(ceil_div(panel_count(g), g->streams), g->block_panels);
  int64_t expert = expert_of(e, experts, task / parts);
  if (expert < 0) return;
  int32_t *rows = (int32_t *)(void *)scratch;
  const scattered_rows to = {rows, result, e->result_pitch};
  task_rows b = {.weights = (const char *)weights + expert * e->expert_bytes,
                 .unpacked = scratch + MOST_COLLECTED,
                 .rounded = (char *)(scratch + MOST_COLLECTED + e->widened_floats),
                 .operands = &to};
  ROLLED for (int64_t next = 0; next < g->pixels;) {
    bool is_first = next == 0;
    ROLLED for (b.count = 0; next < g->pixels && b.count < g->block_pixels; next++) {
      rows[b.count] = (int32_t)next;
      b.count += experts[next] == expert;
    }
    if (!b.count) return;
    bool is_all = is_first && next == g->pixels;
    bool is_rounded = is_all && previous >= 0 && previous / parts == task / parts;
    if (g->unpacks && b.count > MOST_LONE_ROWS) {
      multiply_collected(g, e->format, &b, x, rows, is_rounded, task % parts);
    } else {
      multiply_collected(&lone, e->format, &b, x, rows, is_rounded, task % parts);
    }
  }
}
