// GEMM, and convolution as an implicit GEMM: on tensor cores for halves, and by FMAs for floats.
//
// A row of `a` is all that one output pixel reads: for each tap, `channels` neighbouring elements.
// A row of `b` holds one output channel's taps, each padded to whole chunks. Every pixel of `a` and
// row of `b` starts at a multiple of 16 bytes. Padding is never read.
#pragma once

#include "tile.h"
#include "window.h"

enum { MOST_LOADS = 8 };  // of one operand, by one thread in one stage

typedef struct {
  window window;
  int channels, columns;
  int64_t b_pitch;
  bool halves;
  int tile_rows, tile_columns, warp_rows, warp_columns;
  int depth;   // the chunks of a row in one stage
  int stages;  // of the pipeline, at least 2
  int splits;  // the blocks that share a tile's depth
  epilogue_shape epilogue;
} gemm;

INLINE int gemm_threads(const gemm *g) { return g->warp_rows * g->warp_columns * WARP; }
INLINE int element_bytes(const gemm *g) { return g->halves ? 2 : 4; }
INLINE int tap_chunks(const gemm *g) { return ceil_div32(g->channels * element_bytes(g), CHUNK); }
INLINE int taps(const window *w) { return w->z.kernel * w->y.kernel * w->x.kernel; }
INLINE int rows_at_once(const gemm *g) { return gemm_threads(g) / g->depth; }
INLINE int loads_for(const gemm *g, int rows) { return ceil_div32(rows, rows_at_once(g)); }
INLINE int first_loaded_row(const gemm *g) { return quotient32(thread_index(), g->depth); }

// The rows that a thread copies. Past the last row it repeats that one.
typedef struct {
  const char *a, *b;
  corner pixels[MOST_LOADS];
  int columns[MOST_LOADS];
} gemm_sources;

INLINE void find_rows(const gemm *g, result_tile t, gemm_sources *s) {
  UNROLL for (int i = 0; i < loads_for(g, g->tile_rows); i++) {
    int row = min32(t.first_row + first_loaded_row(g) + i * rows_at_once(g), t.all_rows - 1);
    int column = next_digit(&row, g->window.x.output);
    s->pixels[i] = corner_of(&g->window, row, column);
  }
  UNROLL for (int i = 0; i < loads_for(g, g->tile_columns); i++) {
    s->columns[i] =
        min32(t.first_column + first_loaded_row(g) + i * rows_at_once(g), g->columns - 1);
  }
}

INLINE bool loads_row(const gemm *g, int i, int rows) {
  return (i + 1) * rows_at_once(g) <= rows || first_loaded_row(g) + i * rows_at_once(g) < rows;
}

INLINE void load_stage(const gemm *g, const gemm_sources *s, int step, char *stage) {
  const window *w = &g->window;
  const int size = element_bytes(g), pitch = row_bytes(g->depth);
  const int place = remainder32(thread_index(), g->depth), chunk = step * g->depth + place;
  int tap = taps(w) == 1 ? 0 : quotient32(chunk, tap_chunks(g));
  const int start = (chunk - tap * tap_chunks(g)) * CHUNK;
  const int filled = g->channels * size % CHUNK ? min32(g->channels * size - start, CHUNK) : CHUNK;
  const int bytes = chunk < taps(w) * tap_chunks(g) ? filled : 0;
  const int x = next_digit(&tap, w->x.kernel) * w->x.dilation;
  const int y = next_digit(&tap, w->y.kernel) * w->y.dilation;
  const int z = w->z.kernel == 1 ? 0 : tap * w->z.dilation;
  const int64_t shift = (z * w->z.pitch + y * w->y.pitch + x * w->x.pitch) * size + start;

  char *to = stage + first_loaded_row(g) * pitch + place * CHUNK;
  UNROLL for (int i = 0; i < loads_for(g, g->tile_rows); i++) {
    const corner *c = &s->pixels[i];
    bool reads = bytes && is_inside(&w->z, c->z + z) && is_inside(&w->y, c->y + y) &&
                 is_inside(&w->x, c->x + x);
    const char *from = s->a + (reads ? c->offset * size + shift : 0);
    if (!loads_row(g, i, g->tile_rows)) continue;
    // Neighbouring taps read the same pixels.
    cp_async(to + i * rows_at_once(g) * pitch, from, reads ? bytes : 0, taps(w) > 1);
  }
  to += g->tile_rows * pitch;
  UNROLL for (int i = 0; i < loads_for(g, g->tile_columns); i++) {
    const char *from = s->b + s->columns[i] * g->b_pitch * size + (bytes ? chunk * CHUNK : 0);
    if (!loads_row(g, i, g->tile_columns)) continue;
    cp_async(to + i * rows_at_once(g) * pitch, from, bytes, false);
  }
}

// Leaves the sums of the steps from `first` to before `stop` in shared memory.
INLINE void gemm_steps(const gemm *g, const gemm_sources *s, int first, int stop) {
  const int pitch = row_bytes(g->depth), stage_bytes = (g->tile_rows + g->tile_columns) * pitch;
  const int rows = g->tile_rows / g->warp_rows, columns = g->tile_columns / g->warp_columns;
  const int top = quotient32(warp_index(), g->warp_columns) * rows;
  const int left = remainder32(warp_index(), g->warp_columns) * columns;
  char *shared = shared_memory();
  accumulators c;
  clear(c, rows / FRAGMENT_ROWS, columns / FRAGMENT_COLUMNS);

  // Every turn commits a group, even an empty one, so that a count of groups tells what has landed.
  ROLLED for (int i = 0; i < g->stages - 1; i++) {
    if (first + i < stop) load_stage(g, s, first + i, shared + i * stage_bytes);
    cp_async_commit();
  }
  int reading = 0, writing = g->stages - 1;
  ROLLED for (int step = first; step < stop; step++) {
    cp_async_wait(g->stages - 2);
    barrier();  // this step's stage is whole, and all are done with the last one
    int next = step + g->stages - 1;
    if (next < stop) load_stage(g, s, next, shared + writing * stage_bytes);
    cp_async_commit();
    const char *stage = shared + reading * stage_bytes;
    multiply(c, rows / FRAGMENT_ROWS, columns / FRAGMENT_COLUMNS, stage + top * pitch,
             stage + (g->tile_rows + left) * pitch, g->depth, g->halves);
    writing = reading;
    reading = reading + 1 == g->stages ? 0 : reading + 1;
  }
  barrier();  // the results go over the stages
  const int results = result_pitch(&g->epilogue, g->tile_columns);
  spill(c, rows / FRAGMENT_ROWS, columns / FRAGMENT_COLUMNS,
        (float *)shared_memory() + top * results + left, results);
  barrier();
}

// Split-K. Each block publishes its sums. The last to arrive adds them up, always in one order, and
// alone returns true.
INLINE bool join_splits(const gemm *g, float *partials, uint32_t *counter, int split) {
  const int pitch = result_pitch(&g->epilogue, g->tile_columns);
  const int size = g->tile_rows * g->tile_columns, threads = gemm_threads(g);
  float *results = shared_memory();
  uint32_t *arrivals = (uint32_t *)(results + g->tile_rows * pitch);
  ROLLED for (int at = 4 * thread_index(); at < size; at += 4 * threads) {
    const float *from = results + at + quotient32(at, g->tile_columns) * (pitch - g->tile_columns);
    *(quad *)(partials + split * size + at) = (quad){from[0], from[1], from[2], from[3]};
  }
  barrier();
  if (thread_index() == 0) {  // with the barriers, it releases and acquires for the whole block
    memory_fence();
    *arrivals = atomic_increment(counter, (uint32_t)g->splits - 1);
    memory_fence();
  }
  barrier();
  if (*arrivals != (uint32_t)g->splits - 1) return false;
  ROLLED for (int at = 4 * thread_index(); at < size; at += 4 * threads) {
    float sums[4] = {0}, terms[4];
    UNROLL for (int each = 0; each < g->splits; each++) {
      load_coherent(terms, partials + each * size + at);
      UNROLL for (int i = 0; i < 4; i++)
        sums[i] += terms[i];
    }
    float *to = results + at + quotient32(at, g->tile_columns) * (pitch - g->tile_columns);
    UNROLL for (int i = 0; i < 4; i++)
      to[i] = sums[i];
  }
  barrier();
  return true;
}

// `block` counts within one matrix of a batch, and `partials` and `counters` are that matrix's.
INLINE void gemm_block(const gemm *g, int block, const void *a, const void *b, float *partials,
                       uint32_t *counters, epilogue_function epilogue, const void *operands) {
  const window *w = &g->window;
  const int split = next_digit(&block, g->splits), tile = block;
  const int column = next_digit(&block, ceil_div32(g->columns, g->tile_columns));
  const result_tile t = {g->tile_rows,
                         g->tile_columns,
                         block * g->tile_rows,
                         column * g->tile_columns,
                         w->batch * w->z.output * w->y.output * w->x.output,
                         g->columns};
  gemm_sources sources;
  sources.a = a;
  sources.b = b;
  find_rows(g, t, &sources);

  const int steps = ceil_div32(taps(w) * tap_chunks(g), g->depth);
  const int share = ceil_div32(steps, g->splits);
  gemm_steps(g, &sources, split * share, min32((split + 1) * share, steps));
  if (g->splits > 1) {
    partials += (int64_t)tile * g->splits * g->tile_rows * g->tile_columns;
    if (!join_splits(g, partials, counters + tile, split)) return;
  }
  finish(&g->epilogue, t, gemm_threads(g), epilogue, operands);
}
