// What each program has to itself.
#pragma once

#include "gpu_program.h"
#include "model.h"
#include "pool.h"
#include "regions.h"

struct castiron_program {
  shared_model *model;
  castiron_info info;
  thread_pool *pool;
  gpu_program *gpu;  // NULL on the CPU. With it, `state` is empty and `workspace` only scratch.
  region state;
  region workspace;  // the arena, then each worker's scratch; empty if the caller gave its own
  void **ports;
  int64_t *sizes;
  int64_t *bound_sizes;  // the ports' dimensions as the binding step left them
  int64_t next_step;
  int64_t working_bytes;
  uint64_t machine_bytes;  // 0 until a call needs to know
  open_regions regions;
  castiron_context context;             // for counting tasks; workers have copies
  const struct batch_step *batch_step;  // the one that its threads are running, as a batch's host
};

// As `castiron_load_memory`. `is_expendable` is as in an `iron_file`.
castiron_status load_borrowed(const void *data, size_t bytes, bool is_expendable,
                              const castiron_options *given, castiron_program **program,
                              castiron_message *message);

// Runs a call a step at a time, in place of `castiron_run`. Step 0 begins it, and `next_step` is
// the one to run next. Results stay where the code left them.
castiron_status run_one_step(castiron_program *program, const castiron_call *call, int64_t step,
                             castiron_message *message);

// Appends each dynamic dimension of a method's inputs, at `sizes` or, if that is NULL, its bound.
void append_dynamic_dims(castiron_message *message, const shared_model *model, uint32_t method,
                         const int64_t *sizes);

// Copies a caller's struct that begins with its size. Fields that the caller's header lacks become
// zero, and those that ours lacks must be zero.
castiron_status read_sized_struct(void *ours, size_t our_size, const void *theirs,
                                  castiron_message *message);
