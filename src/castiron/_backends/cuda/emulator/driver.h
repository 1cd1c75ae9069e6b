// What the parts of the stand-in for libcuda share. One lock guards all of it.
#pragma once

#include <stdbool.h>

#include "core.h"
#include "cuda_driver.h"

#define EXPORTED __attribute__((visibility("default")))
#define DECLARE(symbol, parameters) EXPORTED cuda_result symbol parameters;
CUDA_FUNCTIONS(DECLARE)
#undef DECLARE

// As in cuda.h.
enum {
  INVALID_VALUE = 1,
  INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201,
  INVALID_PTX = 218,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ILLEGAL_ADDRESS = 700,
  CONTEXT_IS_DESTROYED = 709,
  ILLEGAL_INSTRUCTION = 715,
  MISALIGNED_ADDRESS = 716,
  INVALID_ADDRESS_SPACE = 717,
  LAUNCH_FAILED = 719,
  NOT_SUPPORTED = 801,
};

// Python mirrors these two.
extern EXPORTED struct settings {
  int64_t devices, capability, memory_bytes, version;
} emulator_settings;

extern EXPORTED struct counts {
  int64_t allocations, allocated_bytes, pinned_allocations, handles, context_references;
  int64_t kernel_launches, graph_instantiations, graph_launches, node_updates;
  int64_t bytes_to_device, bytes_to_host, bytes_within_device;
} emulator_counts;

// ---- context.c

// A function's body is `leave(enter(...) ?: work)`, which holds the lock for the work.
typedef enum {
  NEEDS_NOTHING,
  NEEDS_INIT,
  NEEDS_CONTEXT,  // enough to free something, even after a fault
  NEEDS_SOUND_CONTEXT,
} requirement;
cuda_result enter(requirement requirement);
cuda_result leave(cuda_result result);

int current_device(void);
// As on a GPU, a kernel's fault fails all later work, until its context is destroyed.
void set_fault(cuda_result result, const char *text);
bool has_fault(void);
// A new number each time, in a sequence that starts again when the emulator is reset.
uint64_t next_seed(void);

// ---- handles.c

typedef enum { MODULE = 1, FUNCTION, STREAM, EVENT, GRAPH, NODE, EXECUTABLE } handle_kind;
// Handles are never reused, so a stale one is always an error.
void *new_handle(handle_kind kind, void *object);
// NULL unless it is a live handle of that kind.
void *object_of(const void *handle, handle_kind kind);
void close_handle(const void *handle);
// For small records. Aborts when there is no memory.
void *resized(void *record, size_t bytes);
void *zeroed(size_t bytes);
void *duplicate(const void *record, size_t bytes);

// ---- memory.c

// Lets this thread, and those that it starts, touch device memory.
void allow_device_access(bool allowed);

// ---- modules.c

// Checks a launch and copies its arguments. The caller frees it.
cuda_result prepare_launch(launch **made, const cuda_kernel_node *kernel);
launch *duplicate_launch(const launch *launch);

// ---- grid.c

void run_launch(const launch *launch);
double seconds_now(void);

// ---- streams.c

// A point in a stream: all the work before it.
typedef struct {
  cuda_stream stream;
  uint64_t count;
} mark;

// Does work unless there has been a fault, and in any case frees what `data` points to.
typedef void action(void *data, bool is_cancelled);

cuda_result check_stream(cuda_stream stream);
// Nothing is done until something waits for it. `data` is freed afterwards.
mark enqueue(cuda_stream stream, action *act, void *data);
void enqueue_wait(cuda_stream stream, mark awaited);
void finish_all_work(void);
