// Lays out the operands of amx.h as tiles, in a worker's scratch. Pitches count 32-bit words.
//
// A staged row is all that one output column reads of one input line: its taps along x, side by
// side, with the padding filled in. A plane has such rows for consecutive pixels, so the taps along
// y are the same rows, a whole line further on. With a stride along y, each phase has a plane, and
// so does each tap along z. Rows are cut into chunks of a tile's width, and stored as
// [plane][chunk][part][row], so that any 16 rows are one aligned kilobyte.
#pragma once

#include "amx_tiles.h"
#include "window.h"

#if LANES == 16

typedef enum {
  AMX_BYTES,    // unsigned inputs, and signed weights
  AMX_BFLOATS,  // on both sides
  AMX_SPLIT,    // float32 inputs and float16 weights, each as the sum of two bfloat16 parts
} amx_kind;

typedef struct {
  amx_kind kind;
  window window;
  int64_t groups, group_pitch;
  int64_t channels;  // words of one group's input
  int64_t outputs;   // channels of one group's output
  // The weights are panels, as conv.h takes them.
  int64_t width, weight_group_pitch, weight_panel_pitch, weight_row_pitch;

  int64_t plane_rows;  // room for a task's pixels, and the lines below them
  // A task is some pixels of one slice of an image, times some outputs.
  int64_t block_pixels, block_outputs;
  bool streams_input;  // past L1, so that the weights stay there
  bool prefetches;     // the weights of the next outputs
} amx;

INLINE int64_t amx_parts(const amx *a) { return a->kind == AMX_SPLIT ? 2 : 1; }

// A run is the words that zeros fill to whole chunks: one tap's if they are split, else a line's.
INLINE int64_t amx_run_words(const amx *a) {
  return a->channels * (a->kind == AMX_SPLIT ? 1 : a->window.x.kernel);
}

INLINE int64_t amx_run_chunks(const amx *a) {
  return ceil_div(amx_run_words(a), amx_parts(a) * AMX_SIDE);
}

INLINE int64_t amx_line_chunks(const amx *a) {
  return amx_run_chunks(a) * (a->kind == AMX_SPLIT ? a->window.x.kernel : 1);
}

// Each step multiplies one chunk of one line.
INLINE int64_t amx_steps(const amx *a) {
  return a->window.z.kernel * a->window.y.kernel * amx_line_chunks(a);
}

INLINE int64_t amx_reach(const axis *y) { return (y->kernel - 1) * y->dilation; }
INLINE int64_t amx_phases(const axis *y) { return min(y->stride, amx_reach(y) + 1); }
INLINE int64_t amx_part_pitch(const amx *a) { return a->plane_rows * AMX_SIDE; }
INLINE int64_t amx_chunk_pitch(const amx *a) { return amx_parts(a) * amx_part_pitch(a); }
INLINE int64_t amx_plane_pitch(const amx *a) { return amx_line_chunks(a) * amx_chunk_pitch(a); }

INLINE int64_t amx_staged_words(const amx *a) {
  return a->window.z.kernel * amx_phases(&a->window.y) * amx_plane_pitch(a);
}

// Where a step's inputs start, for the task's first pixel.
INLINE int64_t amx_step_offset(const amx *a, int64_t step) {
  const window *w = &a->window;
  int64_t line = w->z.kernel * w->y.kernel == 1 ? 0 : quotient(step, amx_line_chunks(a));
  int64_t kz = w->z.kernel == 1 ? 0 : quotient(line, w->y.kernel);
  int64_t down = (line - kz * w->y.kernel) * w->y.dilation, lines = quotient(down, w->y.stride);
  int64_t plane = kz * amx_phases(&w->y) + down - lines * w->y.stride;
  return plane * amx_plane_pitch(a) + (step - line * amx_line_chunks(a)) * amx_chunk_pitch(a) +
         lines * w->x.output * AMX_SIDE;
}

// ---- Splitting

INLINE vec paired_bfloats(vec low, vec high) {
  return (vec)((bits)low >> 16 | ((bits)high & 0xffff0000));
}

// The low part takes all of an infinity or a NaN. It meets only the weight's high part, which is
// zero only if the weight is, so the product is what float32 would give.
INLINE vec high_part(vec x, bool is_finite) {
  vec high = (vec)((bits)x & 0xffff0000);
  return is_finite ? high : vec_where(((bits)x & 0x7f800000) != 0x7f800000, high, splat(0));
}

// Channels i and i + 16 share a word on both sides, so nothing crosses lanes. A float16 fits its
// two parts exactly, and a float32 keeps 15 bits or more.
INLINE void store_split(float *high, float *low, vec first, vec second, bool are_finite) {
  vec a = high_part(first, are_finite), b = high_part(second, are_finite);
  store(high, paired_bfloats(a, b));
  store(low, paired_bfloats(first - a, second - b));
}

// ---- Inputs

INLINE void stage_split_tap(const amx *a, float *to, const float *from) {
  int64_t whole = a->channels / (2 * LANES), rest = a->channels % (2 * LANES);
  ROLLED for (int64_t i = 0; i < whole; i++, from += 2 * LANES, to += amx_chunk_pitch(a)) {
    store_split(to, to + amx_part_pitch(a), load(from), load(from + LANES), false);
  }
  if (!rest) return;
  vec second = rest > LANES ? load_lanes(from + LANES, rest - LANES) : splat(0);
  store_split(to, to + amx_part_pitch(a), load_lanes(from, rest), second, false);
}

// To the words of a row from `at` on.
INLINE void stage_words(const amx *a, float *row, int64_t at, const float *from, int64_t count) {
  float *to = row + at / LANES * amx_chunk_pitch(a);
  if (at % LANES) {
    int64_t head = min(LANES - at % LANES, count);
    store_lanes(to + at % LANES, load_lanes(from, head), head);
    from += head, count -= head, to += amx_chunk_pitch(a);
  }
  TWICE for (; count >= LANES; count -= LANES, from += LANES, to += amx_chunk_pitch(a)) {
    store(to, load(from));
  }
  if (count) store(to, load_lanes(from, count));  // zeros, until the next tap comes
}

// `line` is null in the padding.
INLINE void stage_row(const amx *a, float *row, const float *line, int64_t column,
                      const float *zeros) {
  const axis *x = &a->window.x;
  bool is_dense = a->kind != AMX_SPLIT && x->kernel > 1 && x->dilation * x->pitch == a->channels;
  if (is_dense && line && is_interior(x, column, column)) {
    stage_words(a, row, 0, line + tap(x, column, 0) * x->pitch, amx_run_words(a));
    return;
  }
  for (int64_t kx = 0; kx < x->kernel; kx++) {
    bool inside = line && is_inside(x, column, kx);
    const float *from = inside ? line + tap(x, column, kx) * x->pitch : zeros;
    if (a->kind == AMX_SPLIT) {
      stage_split_tap(a, row + kx * amx_run_chunks(a) * amx_chunk_pitch(a), from);
    } else {
      stage_words(a, row, kx * a->channels, from, a->channels);
    }
  }
}

// For `count` pixels from `first` on. The rows past them keep what they held, and spoil only sums
// that nothing reads.
INLINE void amx_stage_input(const amx *a, float *staged, const float *x, const float *zeros,
                            position first, int64_t count) {
  const window *w = &a->window;
  int64_t phases = amx_phases(&w->y);
  ROLLED for (int64_t plane = 0; plane < w->z.kernel * phases; plane++) {
    int64_t kz = plane / phases, phase = plane % phases, y = first.y, column = first.x;
    int64_t rows = count + (amx_reach(&w->y) - phase) / w->y.stride * w->x.output;
    int64_t slice = first.image * w->batch_pitch + tap(&w->z, first.z, kz) * w->z.pitch;
    float *row = staged + plane * amx_plane_pitch(a);
    ROLLED for (; rows > 0; y++, column = 0) {
      int64_t line = tap(&w->y, y, 0) + phase, end = min(column + rows, w->x.output);
      bool inside = is_inside(&w->z, first.z, kz) && within(line, w->y.input);
      const float *from = inside ? x + (slice + line * w->y.pitch) : 0;
      rows -= end - column;
      ROLLED for (; column < end; column++, row += AMX_SIDE) {
        stage_row(a, row, from, column, zeros);
      }
    }
  }
}

// ---- Weights

// Where they are whole tiles already, they are read in place.
INLINE bool amx_stages_weights(const amx *a) {
  return a->kind == AMX_SPLIT || amx_run_words(a) % AMX_SIDE;
}

// The first row for 16 outputs.
INLINE const float *amx_weights_of(const amx *a, const float *weights, int64_t output) {
  int64_t panel = quotient(output, a->width);
  return weights + panel * a->weight_panel_pitch + (output - panel * a->width) / amx_parts(a);
}

INLINE vec weight_row(const amx *a, const float *run, int64_t k) {
  if (amx_run_words(a) % (amx_parts(a) * AMX_SIDE) && k >= amx_run_words(a)) return splat(0);
  const void *row = run + k * a->weight_row_pitch;
  return a->kind == AMX_SPLIT ? load_float16(row, 1, LANES) : (vec)load_words(row);
}

// The tiles of 16 outputs, as [step][part].
INLINE void amx_stage_weights(const amx *a, float *to, const float *weights) {
  ROLLED for (int64_t run = 0; run < amx_steps(a) / amx_run_chunks(a); run++) {
    const float *from = weights + run * amx_run_words(a) * a->weight_row_pitch;
    ROLLED for (int64_t chunk = 0; chunk < amx_run_chunks(a); chunk++) {
      TWICE for (int64_t i = 0; i < AMX_SIDE; i++, to += AMX_SIDE) {
        int64_t k = chunk * amx_parts(a) * AMX_SIDE + i;
        vec first = weight_row(a, from, k);
        if (a->kind == AMX_SPLIT) {
          store_split(to, to + AMX_TILE_WORDS, first, weight_row(a, from, k + AMX_SIDE), true);
        } else {
          store(to, first);
        }
      }
      to += (amx_parts(a) - 1) * AMX_TILE_WORDS;
    }
  }
}

#endif
