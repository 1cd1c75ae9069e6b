// A layer of one row, in a batch of calls (see call.h). The first call takes the rows of all as one
// GEMM, and leaves the sums in scratch. Each call then runs its own epilogue on its own sums.
//
// A row's sums are added in the order of a single call, and so have the same bits.
#pragma once

#include "call.h"
#include "window.h"

// For the first call, whose `x` is in its arena. A tile that is not full repeats the last row.
INLINE const float *input_of_call(const castiron_call_batch *batch, const void *x, int64_t call) {
  uintptr_t offset = (uintptr_t)x - (uintptr_t)batch->arenas[0];
  return (const float *)(const void *)(batch->arenas[min(call, batch->count - 1)] + offset);
}

// For `count` channels from `first`, or those of them that the layer's `outputs` has.
INLINE void epilogue_of_call(epilogue_fn epilogue, const void *operands, const float *sums,
                             int64_t first, int64_t count, int64_t outputs) {
  int64_t channel = first, end = min(first + count, outputs);
  ROLLED for (; channel + LANES <= end; channel += LANES, sums += LANES) {
    epilogue(operands, (const vec[]){load(sums)}, 1, 0, 0, channel, LANES);
  }
  if (outputs % LANES && channel < end) {
    epilogue(operands, (const vec[]){load(sums)}, 1, 0, 0, channel, outputs % LANES);
  }
}
