// conv.h for float16 weights that many pixels read. A task widens its panels once, into scratch,
// unless the task before it left them there. The weights' pitches count halves.
#pragma once

#include "conv.h"

typedef conv conv_widened;

INLINE void conv_widened_task(const conv *c, const void *x, const void *weights, const void *zeros,
                              float *scratch, int64_t previous, int64_t task, epilogue_fn epilogue,
                              const void *operands) {
  conv_place at = conv_place_of(c, task), before = conv_place_of(c, max(previous, 0));
  int64_t panels = at.last_panel - at.first_panel, count = panels * c->weight_panel_pitch;
  const uint16_t *all = (const uint16_t *)weights + at.group * c->weight_group_pitch;
  const uint16_t *halves = all + at.first_panel * c->weight_panel_pitch;
  if (previous < 0 || before.group != at.group || before.first_panel != at.first_panel) {
    TWICE for (int64_t i = 0; i < count; i += LANES) {
      store(scratch + i, load_float16(halves + i, 1, LANES));
    }
  }
  uintptr_t next = (uintptr_t)all + 2 * (uintptr_t)conv_next_weights(c, at);
  conv_block_task(c, at, x, scratch, next, zeros, epilogue, operands);
}
