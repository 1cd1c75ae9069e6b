// conv.h for a GEMM of one row with constant weights, which a batch of calls can share.
#pragma once

#include "batch.h"
#include "conv.h"

typedef struct {
  conv single;
  int rows;  // of the tile in a batch
} conv_batch;

// The next panel is fetched at the pace at which the tiles, between them, go through this one.
INLINE void conv_batch_panel(const conv_batch *g, const castiron_call_batch *batch, const void *x,
                             const float *panel, float *sums, int64_t pitch) {
  const conv *c = &g->single;
  bool takes_four =
      c->microkernel == FLOATS || c->microkernel == SHORTS || c->microkernel == HALF_SUMS;
  int64_t turn_bytes = (takes_four ? 16 : 8) * c->weight_row_pitch;
  int64_t requests = min(ceil_div(turn_bytes, 64), 4);
  prefetcher ahead = {beyond(panel, c->weight_panel_pitch), requests,
                      turn_bytes / requests / ceil_div(batch->count, g->rows)};
  ROLLED for (int64_t row = 0; row < batch->count; row += g->rows) {
    tile_rows a = {.apart = 0};
    UNROLL for (int m = 0; m < g->rows; m++) {
      a.start[m] = input_of_call(batch, x, row + m), a.pitch[m] = 1;
    }
    tile t;
    tile_clear(&t, g->rows, c->vectors);
    word_accumulate(c->microkernel, &t, g->rows, c->vectors, &a, panel, c->weight_row_pitch,
                    c->channels, &ahead);
    if (sums_in_squares(c->microkernel)) mmla_finish(&t, g->rows, c->vectors);
    UNROLL for (int m = 0; m < g->rows; m++) {
      UNROLL for (int n = 0; n < c->vectors; n++) {
        store(sums + (row + m) * pitch + n * LANES,
              accumulated_floats(c->microkernel, t.acc[m][n]));
      }
    }
  }
}

// Scratch holds each call's sums for the task's panels.
INLINE void conv_batch_task(const conv_batch *g, const void *x, const void *weights,
                            const void *zeros, float *scratch, const castiron_context *context,
                            int64_t task, epilogue_fn epilogue, const void *operands) {
  const conv *c = &g->single;
  const castiron_call_batch *batch = castiron_batch_of(context);
  if (!batch) {
    conv_task(c, x, weights, zeros, task, epilogue, operands);
    return;
  }
  int64_t width = c->vectors * LANES, pitch = c->block_panels * width;
  int64_t first = task * c->block_panels,
          end = min(first + c->block_panels, ceil_div(c->outputs, width));
  ROLLED for (int64_t panel = first; batch->index == 0 && panel < end; panel++) {
    conv_batch_panel(g, batch, x, (const float *)weights + panel * c->weight_panel_pitch,
                     scratch + (panel - first) * width, pitch);
  }
  epilogue_of_call(epilogue, operands, scratch + batch->index * pitch, first * width, pitch,
                   c->outputs);
}
