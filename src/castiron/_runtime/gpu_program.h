// What each program has to itself on a GPU: its memory, its stream and its graphs.
#pragma once

#include "gpu_graphs.h"

#define GPU_NO_FAULT UINT64_MAX

typedef enum {
  GPU_IN_GRAPHS,
  GPU_ONE_BY_ONE,
  GPU_TIMED,  // one by one, each between two events
} gpu_launching;

typedef struct {
  gpu_model *model;
  const gpu_device *device;
  const file_tables *tables;
  gpu_buffer arena, state, flags;
  gpu_buffer *staged;  // for each port that cannot be used where it lies
  uint64_t port_count;
  char *pinned;  // every copy to or from the host passes through it
  uint64_t pinned_bytes;
  uint64_t *fault_copy;  // pinned too
  cuda_stream own_stream;
  cuda_event finished;       // follows the work of the last call that did not wait
  cuda_event before, after;  // for timing
  gpu_graphs graphs;
  bool is_busy;           // whether `finished` may still be to come
  bool pinned_is_in_use;  // whether a copy from `pinned` may be
  bool owes_reset;

  // Of the call that is under way.
  bool has_entered;
  cuda_stream stream;
  gpu_launching launching;
  uint64_t step;            // numbered as the file's layers are
  bool may_have_faulted;    // since `fault_copy` was last read
  castiron_status failure;  // of a function that the model's code called
  castiron_message why;     // of that failure
  uint64_t fault;           // what a kernel reported, or GPU_NO_FAULT
  uint64_t kernel_nanoseconds;
  bool has_copied;  // in this step
} gpu_program;

// What it leaves in `gpu` must be freed, also when it fails.
castiron_status gpu_program_create(gpu_program **gpu, gpu_model *model, const file_tables *tables,
                                   uint64_t port_count, castiron_message *message);
castiron_status gpu_program_make_arena(gpu_program *gpu, uint64_t bytes, castiron_message *message);
// Waits for the program's work. Accepts NULL.
void gpu_program_free(gpu_program *gpu);
// If it fails, the next call tries again and gives the reason.
void gpu_program_reset(gpu_program *gpu);

// ---- The rest is for use between `gpu_enter` and `gpu_leave`.

// Has all further work go on `stream`, after the program's earlier work.
castiron_status gpu_program_use_stream(gpu_program *gpu, cuda_stream stream,
                                       castiron_message *message);
// Waits for the stream.
castiron_status gpu_program_wait(gpu_program *gpu, castiron_message *message);
// Queues the restoring of the initial state, and of the flags.
castiron_status gpu_program_restore_state(gpu_program *gpu, castiron_message *message);
castiron_status gpu_program_clear_flags(gpu_program *gpu, castiron_message *message);
// Makes `pinned` that large. Its contents may be lost.
castiron_status gpu_program_reserve_pinned(gpu_program *gpu, uint64_t bytes,
                                           castiron_message *message);
// Queues a copy by way of `pinned`, at `offset` in it, which nothing else may be using.
castiron_status gpu_program_upload(gpu_program *gpu, cuda_address to, const void *from,
                                   uint64_t bytes, uint64_t offset, castiron_message *message);
