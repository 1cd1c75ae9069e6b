// block_quantised.h for one row, which a batch of calls can share.
#pragma once

#include "batch.h"
#include "block_quantised.h"

typedef struct {
  block_quantised single;
  int rows;  // of the tile in a batch
} block_quantised_batch;

INLINE void round_calls(const block_quantised *g, const castiron_call_batch *batch, char *to,
                        const float *x) {
  ROLLED for (int64_t row = 0; row < ceil_div(batch->count, g->rows) * g->rows; row++) {
    round_row(g, to, row, input_of_call(batch, x, row));
  }
}

// The next panel is fetched at the pace at which the tiles, between them, go through this one.
INLINE void multiply_calls(const block_quantised *g, int64_t count, const char *x,
                           const char *panel, float *sums, int64_t pitch) {
  int64_t groups = ceil_div(g->channels, GROUP), turn_bytes = strip_count(g) * group_bytes(g);
  int64_t requests = ceil_div(turn_bytes, 64);
  uintptr_t ahead = (uintptr_t)panel + (uintptr_t)(groups * turn_bytes);
  uintptr_t stride = (uintptr_t)ceil_div(turn_bytes, requests * ceil_div(count, g->rows));
  ROLLED for (int64_t row = 0; row < count; row += g->rows) {
    tile t;
    tile_clear(&t, g->rows, g->vectors);
    ROLLED for (int64_t i = 0; i < groups; i++, x += g->rows * input_bytes(g)) {
      UNROLL for (int n = 0; n < requests; n++, ahead += stride) {
        __builtin_prefetch((const void *)ahead, 0, 2);
      }
      multiply_group(g, &t, x, panel, i);
      __asm__("" : "+m"(t));  // the registers are for the integers
    }
    UNROLL for (int m = 0; m < g->rows; m++) {
      UNROLL for (int n = 0; n < g->vectors; n++) {
        store(sums + (row + m) * pitch + n * LANES, t.acc[m][n]);
      }
    }
  }
}

// A task has the panels of a single call's. Scratch holds their sums, as [call][stream][panel], and
// then the rounded rows.
INLINE void block_quantised_batch_task(const block_quantised_batch *both, const float *x,
                                       const void *weights, float *scratch,
                                       const castiron_context *context, int64_t task,
                                       epilogue_fn epilogue, const void *operands) {
  const castiron_call_batch *batch = castiron_batch_of(context);
  if (!batch) {
    block_quantised_task(&both->single, x, weights, scratch, context->previous_task, task, epilogue,
                         operands);
    return;
  }
  block_quantised g = both->single;
  g.rows = both->rows;
  int64_t width = g.vectors * LANES, run = g.block_panels * width, pitch = g.streams * run;
  int64_t apart = ceil_div(panel_count(&g), g.streams), first = task * g.block_panels;
  int64_t count = min(apart - first, g.block_panels);
  task_rows b = {.weights = weights, .rounded = (char *)(scratch + CASTIRON_MOST_CALLS * pitch)};
  if (batch->index == 0 && batch->previous_task < 0) round_calls(&g, batch, b.rounded, x);
  ROLLED for (int64_t i = 0; batch->index == 0 && i < count * g.streams; i++) {
    int64_t stream = i % g.streams, panel = stream * apart + first + i / g.streams;
    if (panel >= panel_count(&g)) continue;
    multiply_calls(&g, batch->count, b.rounded, panel_at(&g, &b, panel),
                   scratch + stream * run + i / g.streams * width, pitch);
  }
  ROLLED for (int64_t stream = 0; stream < g.streams; stream++) {
    epilogue_of_call(epilogue, operands, scratch + batch->index * pitch + stream * run,
                     (stream * apart + first) * width, count * width, g.outputs);
  }
}
