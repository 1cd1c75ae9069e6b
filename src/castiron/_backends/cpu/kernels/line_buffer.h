// Line-buffered fusion: several layers go through an image together, one output row in each task.
#pragma once

#include "call.h"
#include "vector.h"

typedef struct {
  int64_t first, end;
} row_range;

// The rows under the window of output row `task` that the ring does not hold yet. Rows are
// counted through all images of the batch.
INLINE row_range missing_rows(const castiron_context *context, int64_t task, int64_t input_height,
                              int64_t output_height, int64_t span, int64_t stride,
                              int64_t padding) {
  int64_t y = task % output_height, top = y * stride - padding;
  int64_t held = y > 0 && context->previous_task == task - 1 ? max(span - stride, 0) : 0;
  int64_t image = task / output_height * input_height;
  return (row_range){image + max(top + held, 0), image + min(top + span, input_height)};
}

// The offset may lie outside the scratch, so this is not pointer arithmetic.
INLINE void *in_scratch(const castiron_context *context, int64_t offset) {
  return (void *)((uintptr_t)context->scratch + (uintptr_t)offset);
}
