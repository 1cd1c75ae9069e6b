// Packs weights at load: loop nests that copy from the file's layout to a kernel's, and may
// transform a filter's taps on the way. Tables describe them, so one object serves every model.
#pragma once

#include "call.h"

enum { MOST_TRANSFORMED_TAPS = 32 };

typedef enum {
  COPY,
  FLOAT32_TO_FLOAT32,
  FLOAT16_TO_FLOAT32,
  BFLOAT16_TO_FLOAT32,
  INT8_TO_FLOAT32,
  INT8_TO_INT16
} reorder_conversion;

// Pitches and offsets are in bytes.
typedef struct {
  int64_t count, from_pitch, to_pitch;
  int64_t listed;  // -1, or where `offsets` has a pair for each turn, in place of the pitches
} reorder_loop;

// The last loop of a copy is a run of bytes. That of a conversion is one of elements.
typedef struct {
  int64_t from, to;
  int64_t first_task, task_turns;  // a task takes some turns of the first loop
  int32_t first_loop, depth;
  reorder_conversion conversion;
  int32_t taps, points;
  int32_t places;  // in `offsets`: those of the taps, and then those of the points
  int32_t matrix;  // in `matrices`: [point][tap]
} reorder;

// The context keeps this from being a constant, whose pointers would need relocations.
typedef struct {
  const castiron_context *context;
  const reorder *reorders;
  const reorder_loop *loops;
  const int64_t *offsets;
  const double *matrices;
  const int64_t *first_tasks;  // of each step, and then the number of tasks
  int64_t reorder_count;
} reorder_tables;

// As an image's entry.
int64_t reorder_step(const reorder_tables *tables, int64_t step, int64_t task);
