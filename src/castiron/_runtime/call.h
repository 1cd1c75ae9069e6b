// The call interface between the runtime and a model's code. Released files depend on it:
// append to the context, and never change what is here.
#ifndef CASTIRON_CALL_H
#define CASTIRON_CALL_H

#include <stdint.h>

// Calls into and out of the code follow System V on x86-64 and AAPCS64 on Arm, on every system.
#if defined(_WIN32) && defined(__x86_64__)
#define CASTIRON_CALL __attribute__((sysv_abi))
#else
#define CASTIRON_CALL
#endif

// An input or an output of a delegate's region: dense and row-major. `dtype` is as in a port.
typedef struct castiron_call_operand {
  void *data;
  const int64_t *shape;
  uint32_t rank, dtype;
} castiron_call_operand;

// One launch of a GPU kernel, in one dimension. Launches are gathered into graphs.
typedef struct castiron_launch {
  const char *kernel;        // its name, which lasts as long as the code
  const int64_t *arguments;  // each is a device address or a size
  const uint32_t *after;     // the positions of the launches that must finish before it starts
  int64_t blocks;            // at least 1
  uint32_t module;           // the PTX module that holds the kernel
  uint32_t threads, shared_bytes;
  uint32_t argument_count, after_count;
  // Its place in its graph, in which every call makes the same launches. At 0 a new graph begins,
  // which runs after all earlier ones.
  uint32_t position;
  uint32_t may_fault;
} castiron_launch;

// Device memory that each program has to itself.
typedef struct castiron_device_flags {
  // All ones, or the least `step << 32 | fault` of any kernel. The step counts from the method's
  // first.
  uint64_t fault;
  uint32_t counters[];  // they start at zero, and each kernel leaves them so
} castiron_device_flags;

#define CASTIRON_MOST_CALLS 16

// Calls of one method that run a task in turn, on one worker and with one scratch. Those that have
// no such task are left out. The first may do the others' work, and leave their results in scratch.
typedef struct castiron_call_batch {
  int64_t count;          // from 2 to CASTIRON_MOST_CALLS
  int64_t index;          // of this call
  char *const *arenas;    // of each call
  int64_t previous_task;  // as in a context, for the same calls; the context's own is -1
} castiron_call_batch;

// Each worker has a context of its own. Weights, state, arena and scratch are 64-byte aligned;
// ports are aligned only to their element type.
typedef struct castiron_context {
  uint64_t size;       // sizeof(castiron_context) in the runtime that filled it
  void *const *ports;  // the method's inputs, then its outputs; each dense and row-major
  const char *weights;
  char *state;    // kept between calls, shared by all methods
  char *arena;    // shared by all workers; holds nothing between calls
  char *scratch;  // this worker's alone
  // Every dimension of every port, in order, and then slots that the code keeps for itself.
  int64_t *sizes;
  // The step that runs next, counted from the method's first. The runtime sets it to the
  // following step; a step with one task may overwrite it, to branch or loop.
  int64_t *next_step;
  // The task of this run of this step that last used `scratch`, or -1. A task may reuse what
  // that one left there, provided that computing it afresh would give the same bits.
  int64_t previous_task;
  // Has a delegate run the file's n-th region, on its inputs and then its outputs. Only a step with
  // one task may call it, and must return what it returns.
  int64_t(CASTIRON_CALL *run_region)(void *runtime, int64_t region,
                                     const castiron_call_operand *operands, int64_t input_count,
                                     int64_t output_count);
  void *runtime;
  // NULL, or where the binding step may put the least bytes that a call of these sizes writes, so
  // that the runtime can refuse one that does not fit the machine.
  int64_t *working_bytes;

  // The next four are for a GPU's build. Its ports, weights, state and arena are device addresses,
  // aligned to 16 bytes at least, and its scratch is the host's. Each step has at most one task,
  // which must return at once any result of these functions that is not 0.
  int64_t(CASTIRON_CALL *launch)(void *runtime, const castiron_launch *launch);
  // Each waits for all launches so far, and then copies.
  int64_t(CASTIRON_CALL *to_host)(void *runtime, void *to, const void *from, int64_t bytes);
  int64_t(CASTIRON_CALL *to_device)(void *runtime, void *to, const void *from, int64_t bytes);
  castiron_device_flags *device_flags;

  const castiron_call_batch *batch;  // NULL for a call that runs this task alone

  char *packed;  // what the build packs from `weights` at load, and then only reads
} castiron_context;

static inline const castiron_call_batch *castiron_batch_of(const castiron_context *context) {
  return context->size > __builtin_offsetof(castiron_context, batch) ? context->batch : 0;
}

static inline void castiron_report_working_bytes(const castiron_context *context, int64_t bytes) {
  if (context->size <= __builtin_offsetof(castiron_context, working_bytes)) return;
  if (context->working_bytes) *context->working_bytes = bytes;
}

// Passed as `task`, asks how many tasks the step has. That may be 0, and may depend on `sizes`,
// but never on the number of threads.
#define CASTIRON_COUNT_TASKS (-1)

// Added to a fault's number, says that the inputs break a condition of the model's.
#define CASTIRON_INPUT_FAULT (INT64_C(1) << 30)

// The first byte of a code image. Runs one task, and returns 0 or a fault's number: its place,
// from 1, in the method's list of faults. The tasks of a step may run in any order and at once.
//
// A method's first step binds sizes. It has one task and touches no tensor: it checks
// the inputs' dimensions and writes the outputs'. One that depends on data gets its upper bound
// there, and its real value from a later step.
typedef CASTIRON_CALL int64_t castiron_entry(const castiron_context *context, int64_t step,
                                             int64_t task);

#endif
