// Runs a method's steps in WebAssembly. Each thread has an instance of the module, and all share
// one memory, which instance.js lays out.
//
// Tasks are shared out as in ../pool.c. But there is no clock here, and a page's main thread may
// never sleep.
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "call.h"
#include "hash.h"

#define EXPORT(name) __attribute__((export_name(#name))) name
// An engine optimises a function for its next call, and `serve` has none.
#define OPTIMISABLE static __attribute__((noinline))
#define NO_FAULT UINT64_MAX

enum { MOST_THREADS = 64, CACHE_LINE = 128 };
// Each turn takes a cycle or two, so that these outlast a serial step and a gap between calls.
enum { SPINS_IN_CALL = 1 << 20, SPINS_BETWEEN_CALLS = 1 << 18 };

castiron_entry entry;

// A count that a thread can wait on.
typedef struct {
  alignas(CACHE_LINE) _Atomic uint32_t count;
  _Atomic uint32_t sleepers;
} event;

typedef struct {
  alignas(CACHE_LINE) _Atomic uint64_t share;  // the end in the high half, the next task in the low
  alignas(CACHE_LINE) castiron_context context;
} worker;

static worker workers[MOST_THREADS];
static uint32_t thread_count;
static bool caller_may_sleep;
static int64_t step, next_step;  // a worker may read `step` once it has claimed a task
static event posted, finished;   // steps, and the tasks that workers have run
static _Atomic uint64_t first_fault = NO_FAULT;  // the task in the high half, its fault in the low
static _Atomic bool in_call, is_stopped;

static void advance(event *e, uint32_t by) {
  e->count += by;
  if (e->sleepers) __builtin_wasm_memory_atomic_notify((int *)&e->count, MOST_THREADS);
}

OPTIMISABLE void wait_for_change(event *e, uint32_t seen, bool may_sleep) {
  for (uint32_t spins = 0; e->count == seen && !is_stopped; spins++) {
    if (!may_sleep || spins < (in_call ? SPINS_IN_CALL : SPINS_BETWEEN_CALLS)) continue;
    e->sleepers++;
    __builtin_wasm_memory_atomic_wait32((int *)&e->count, (int)seen, -1);
    e->sleepers--;
  }
}

// Returns a task of `owner`, or -1.
static int64_t claim(worker *owner, bool from_back) {
  for (uint64_t share = owner->share; (uint32_t)share != share >> 32;) {
    uint64_t rest = from_back ? share - (UINT64_C(1) << 32) : share + 1;
    if (atomic_compare_exchange_weak(&owner->share, &share, rest)) {
      return from_back ? (int64_t)(rest >> 32) : (uint32_t)share;
    }
  }
  return -1;
}

static void record_fault(int64_t task, int64_t fault) {
  uint64_t ours = (uint64_t)task << 32 | (uint32_t)fault, first = first_fault;
  while (ours < first && !atomic_compare_exchange_weak(&first_fault, &first, ours)) {
  }
}

// Runs tasks until none is left to claim, and returns how many it ran.
OPTIMISABLE uint32_t work(worker *self) {
  uint32_t ran = 0;
  int64_t previous = -1;
  worker *owner = self;
  do {
    for (int64_t task; (task = claim(owner, owner != self)) >= 0; previous = task, ran++) {
      self->context.previous_task = previous;
      int64_t fault = entry(&self->context, step, task);
      if (fault) record_fault(task, fault);
    }
    if (++owner == workers + thread_count) owner = workers;
  } while (owner != self);
  return ran;
}

static int64_t run_alone(int64_t tasks) {
  for (int64_t task = 0; task < tasks; task++) {
    workers->context.previous_task = task - 1;
    int64_t fault = entry(&workers->context, step, task);
    if (fault) return fault;
  }
  return 0;
}

static int64_t run_together(uint64_t tasks) {
  uint32_t awaited = finished.count + (uint32_t)tasks;
  for (uint64_t w = 0, begin = 0, end; w < thread_count; w++, begin = end) {
    end = (tasks * (w + 1) + thread_count - 1) / thread_count;
    workers[w].share = end << 32 | begin;
  }
  advance(&posted, 1);
  awaited -= work(workers);
  for (uint32_t seen; (seen = finished.count) != awaited;) {
    if (is_stopped) __builtin_trap();  // a worker has crashed, and its tasks will never end
    wait_for_change(&finished, seen, caller_may_sleep);
  }
  uint64_t fault = atomic_exchange(&first_fault, NO_FAULT);
  return fault == NO_FAULT ? 0 : (uint32_t)fault;
}

// Comes before any worker starts.
void EXPORT(prepare)(uint32_t threads, bool may_sleep, void *const *ports, int64_t *sizes,
                     const char *weights, char *packed, char *state, char *arena, char *scratch,
                     uint32_t scratch_bytes) {
  thread_count = threads, caller_may_sleep = may_sleep;
  for (uint32_t w = 0; w < threads; w++) {
    workers[w].context = (castiron_context){.size = sizeof(castiron_context),
                                            .ports = ports,
                                            .weights = weights,
                                            .state = state,
                                            .arena = arena,
                                            .scratch = scratch + w * scratch_bytes,
                                            .sizes = sizes,
                                            .next_step = &next_step,
                                            .packed = packed};
  }
}

// Returns 0, or the fault of the step that `last_step` gives.
int32_t EXPORT(run)(int32_t first_step, int32_t step_count) {
  int64_t fault = 0;
  in_call = true;
  for (next_step = 0; next_step < step_count && !fault;) {
    step = first_step + next_step++;
    int64_t tasks = entry(&workers->context, step, CASTIRON_COUNT_TASKS);
    bool is_serial = tasks <= 1 || thread_count == 1 || tasks > UINT32_MAX;
    fault = is_serial ? run_alone(tasks) : run_together((uint64_t)tasks);
  }
  in_call = false;
  return (int32_t)fault;
}

int32_t EXPORT(last_step)(void) { return (int32_t)step; }

// A worker's whole life.
void EXPORT(serve)(uint32_t index) {
  for (uint32_t seen; seen = posted.count, !is_stopped;) {
    uint32_t ran = work(&workers[index]);
    if (ran) advance(&finished, ran);
    wait_for_change(&posted, seen, true);
  }
}

void EXPORT(stop)(void) {
  is_stopped = true;
  advance(&posted, 1);
  advance(&finished, UINT32_C(1) << 31);  // wakes the caller, and is never what it awaits
}

uint64_t EXPORT(checksum)(const char *data, uint32_t bytes) {
  return hash_finish(hash_start(), data, bytes);
}
