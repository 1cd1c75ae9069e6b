// Convolutions and GEMMs on AMX. A block is 32 pixels times 32 outputs: tiles 0 to 3 hold its sums,
// 4 and 5 its inputs, and 6 and 7 its weights. The vector units are idle meanwhile, so between one
// block's steps they run the epilogue of the block before.
#pragma once

#include "amx_operands.h"

#if LANES == 16

enum { AMX_BLOCK = 32, AMX_EPILOGUE_ROWS = 8, AMX_PIECES = 2 * AMX_BLOCK / AMX_EPILOGUE_ROWS };

typedef struct {
  int64_t group, pixel, output;
  int64_t rows;            // or 0 if there is no such block
  vec (*sums)[AMX_BLOCK];  // for each half of the outputs
} amx_block;

enum { AMX_NEW_INPUTS = 1, AMX_NEW_WEIGHTS = 2, AMX_ALL_NEW = 3 };

// Adds the products of one or two tiles on each side, and loads those that `loads` names. A tile is
// loaded as late as it can be, since it must wait for the last product that read it.
INLINE void amx_products(const amx *a, amx_tiles *t, int loads, bool is_tall, bool is_wide,
                         const float *x, const float *left, const float *right, int64_t pitch) {
#define LOAD_INPUT(n, from)           \
  if (a->streams_input)               \
    AMX_STREAM(t, n, from, AMX_SIDE); \
  else                                \
    AMX_LOAD(t, n, from, AMX_SIDE)
#define ADD_PRODUCT(sums, input, weights)   \
  if (a->kind == AMX_BYTES)                 \
    AMX_DOT_BYTES(t, sums, input, weights); \
  else                                      \
    AMX_DOT_BFLOATS(t, sums, input, weights)
  if (loads & AMX_NEW_INPUTS) {
    LOAD_INPUT(4, x);
  }
  if (loads & AMX_NEW_WEIGHTS) AMX_LOAD(t, 6, left, pitch);
  ADD_PRODUCT(0, 4, 6);
  if (is_wide) {
    if (loads & AMX_NEW_WEIGHTS) AMX_LOAD(t, 7, right, pitch);
    ADD_PRODUCT(1, 4, 7);
  }
  if (!is_tall) return;
  if (loads & AMX_NEW_INPUTS) {
    LOAD_INPUT(5, x + AMX_TILE_WORDS);
  }
  ADD_PRODUCT(2, 5, 6);
  if (is_wide) {
    ADD_PRODUCT(3, 5, 7);
  }
#undef LOAD_INPUT
#undef ADD_PRODUCT
}

// `x` is the block's first staged row, and `weights` has a place for each half of its outputs.
INLINE void amx_step(const amx *a, amx_tiles *t, const amx_block *b, int64_t step, const float *x,
                     const float *const weights[2]) {
  bool is_tall = b->rows > AMX_SIDE;
  bool is_wide = (a->outputs - 1) % AMX_BLOCK >= AMX_SIDE || b->output + AMX_SIDE < a->outputs;
  int64_t pitch = amx_stages_weights(a) ? AMX_SIDE : a->weight_row_pitch;
  int64_t offset = step * amx_parts(a) * AMX_SIDE * pitch;
  const float *left = weights[0] + offset, *right = weights[1] + offset;
  x += amx_step_offset(a, step);
  if (step == 0) {
    AMX_ZERO(t, 0);
    AMX_ZERO(t, 1);
    AMX_ZERO(t, 2);
    AMX_ZERO(t, 3);
  }
  if (a->kind == AMX_SPLIT) {  // high times low, high times high, and low times high
    amx_products(a, t, AMX_ALL_NEW, is_tall, is_wide, x, left + AMX_TILE_WORDS,
                 right + AMX_TILE_WORDS, pitch);
    amx_products(a, t, AMX_NEW_WEIGHTS, is_tall, is_wide, 0, left, right, pitch);
    amx_products(a, t, AMX_NEW_INPUTS, is_tall, is_wide, x + amx_part_pitch(a), 0, 0, pitch);
  } else {
    amx_products(a, t, AMX_ALL_NEW, is_tall, is_wide, x, left, right, pitch);
  }
  if (step + 1 < amx_steps(a)) return;
  AMX_STORE(t, 0, b->sums[0]);
  if (is_wide) AMX_STORE(t, 1, b->sums[1]);
  if (is_tall) AMX_STORE(t, 2, b->sums[0] + AMX_SIDE);
  if (is_tall && is_wide) AMX_STORE(t, 3, b->sums[1] + AMX_SIDE);
}

INLINE void amx_finish_rows(const amx *a, const amx_block *b, int64_t row, int count, int64_t half,
                            epilogue_fn epilogue, const void *operands) {
  vec sums[AMX_EPILOGUE_ROWS];
  UNROLL for (int m = 0; m < count; m++) {
    vec raw = b->sums[half][row + m];
    sums[m] = a->kind == AMX_BYTES ? __builtin_convertvector((mask)raw, vec) : raw;
  }
  int64_t output = b->output + half * LANES, spare = a->outputs % LANES;
  if (spare && output + LANES > a->outputs) {
    epilogue(operands, sums, count, b->group, b->pixel + row, output, spare);
  } else {
    epilogue(operands, sums, count, b->group, b->pixel + row, output, LANES);
  }
}

// Runs one piece of the epilogue of `b`, and fetches what the same piece of `next` will touch.
INLINE void amx_finish(const amx *a, const amx_block *b, const amx_block *next, int64_t piece,
                       epilogue_fn epilogue, const void *operands) {
  int64_t row = piece / 2 * AMX_EPILOGUE_ROWS, half = piece % 2;
  if (row + AMX_EPILOGUE_ROWS <= next->rows && next->output + half * LANES < a->outputs) {
    prefetch_for(epilogue, operands, AMX_EPILOGUE_ROWS, next->group, next->pixel + row,
                 next->output + half * LANES, 1);
  }
  if (b->output + half * LANES >= a->outputs) return;
  if (row + AMX_EPILOGUE_ROWS <= b->rows) {
    amx_finish_rows(a, b, row, AMX_EPILOGUE_ROWS, half, epilogue, operands);
  } else if (a->window.y.output * a->window.x.output % AMX_EPILOGUE_ROWS) {
    ROLLED for (; row < b->rows; row++) { amx_finish_rows(a, b, row, 1, half, epilogue, operands); }
  }
}

// Finds the weights of the 32 outputs from `output` on. Past the last output, the first half
// stands in for the second.
INLINE void amx_find_weights(const amx *a, const float *found[2], const float *weights,
                             int64_t output, float *room) {
  ROLLED for (int64_t half = 0; half < 2; half++, output += AMX_SIDE) {
    if (half && output >= a->outputs) {
      found[1] = found[0];
    } else if (amx_stages_weights(a)) {
      float *staged = room + half * amx_steps(a) * amx_parts(a) * AMX_TILE_WORDS;
      amx_stage_weights(a, staged, amx_weights_of(a, weights, output));
      found[half] = staged;
    } else {
      found[half] = amx_weights_of(a, weights, output);
    }
  }
}

// Neighbouring tasks differ in their outputs, and so share the staged input. `zeros` holds one
// group's input channels, each at its zero point.
INLINE void amx_task(const amx *a, const void *x, const void *all_weights, const void *zeros,
                     float *scratch, int64_t previous, int64_t task, epilogue_fn epilogue,
                     const void *operands) {
  const window *w = &a->window;
  int64_t area = w->y.output * w->x.output, slices = w->batch * w->z.output;
  int64_t across = ceil_div(a->outputs, a->block_outputs), down = ceil_div(area, a->block_pixels);
  int64_t place = task / across, first = place % down * a->block_pixels;
  int64_t group = a->groups == 1 ? 0 : place / down / slices;
  int64_t pixel = place / down % slices * area + first, count = min(a->block_pixels, area - first);
  if (previous < 0 || previous / across != place) {
    const float *input = (const float *)x + group * a->group_pitch;
    amx_stage_input(a, scratch, input, zeros, locate(w, pixel), count);
  }

  const float *weights = (const float *)all_weights + group * a->weight_group_pitch, *found[2];
  int64_t output = task % across * a->block_outputs, row = 0;
  int64_t end = min(output + a->block_outputs, a->outputs);
  // A step reads 32 cache lines of weights, for each block of pixels. To fetch them all in one
  // step would keep the tiles' own loads waiting.
  int64_t prefetches = a->prefetches ? ceil_div(32, max(ceil_div(count, AMX_BLOCK), 2)) : 0;
  uintptr_t ahead = 0;
  vec sums[2][2][AMX_BLOCK];
  amx_tiles tiles;
  amx_configure(&tiles);
  amx_block last = {.sums = sums[1]};
  do {
    int64_t rows = output < end ? min(count - row, AMX_BLOCK) : 0;
    amx_block b = {group, pixel + row, output, rows, sums[last.sums == sums[0]]};
    if (rows && row == 0) {
      amx_find_weights(a, found, weights, output, scratch + amx_staged_words(a));
      int64_t passed = (output + max(a->width, AMX_BLOCK)) * a->weight_panel_pitch / a->width;
      ahead = (uintptr_t)weights + 4 * (uintptr_t)passed;
    }
    ROLLED for (int64_t step = 0, piece = 0; step < amx_steps(a); step++) {
      if (rows) {
        amx_step(a, &tiles, &b, step, scratch + row * AMX_SIDE, found);
        ROLLED for (int64_t i = 0; i < prefetches; i++, ahead += 64) {
          __builtin_prefetch((const void *)ahead, 0, 2);
        }
      }
      ROLLED for (; (piece + 1) * amx_steps(a) <= (step + 1) * AMX_PIECES; piece++) {
        amx_finish(a, &last, &b, piece, epilogue, operands);
      }
    }
    last = b;
    if ((row += AMX_BLOCK) >= count) row = 0, output += AMX_BLOCK;
  } while (last.rows);
}

#endif
