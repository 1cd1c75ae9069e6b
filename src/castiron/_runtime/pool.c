// Each worker owns a contiguous share of a step's tasks, held in one atomic word. It takes tasks
// from the front, and then steals from the back of the others' shares. A step ends when its tasks
// are finished, so a worker that is asleep or preempted while idle holds nobody up.
//
// A worker reports its tasks only when it finds no more. The step cannot end before that, so all
// that it claims in between belongs to one step, and shares need no generation number.
#include "pool.h"

#include <stdalign.h>
#include <stdatomic.h>

#include "cpu.h"
#include "system.h"

enum { CACHE_LINE = 128 };  // two lines on x86, whose prefetcher fetches them in pairs

// A waiter spins, then yields, then sleeps. Waking it costs tens of microseconds, so it outlasts a
// serial step, and the gap between calls that are made in a loop.
enum { SPIN_NS = 30000, AWAKE_BETWEEN_CALLS_NS = 300000, AWAKE_IN_CALL_NS = 5000000 };
enum { SPINS_PER_CLOCK_READING = 64 };
enum { POLL_INTERVAL_NS = 100000000, TASKS_PER_CLOCK_READING = 8 };

#define NO_FAULT UINT64_MAX

// Bit 0 says that someone may be asleep on it. The rest counts wake-ups.
typedef _Atomic uint32_t event;

typedef struct {
  // What the caller hands over shares one line, so that it arrives in one transfer.
  alignas(CACHE_LINE) _Atomic uint64_t share;  // the end in the high half, the next task in the low
  int64_t step;                                // may be read once a task has been claimed

  alignas(CACHE_LINE) castiron_context context;
  thread_pool *pool;
  system_thread thread;
  bool started;
} worker;

struct thread_pool {
  region memory;  // its own
  castiron_entry *entry;
  castiron_parallel_for *parallel_for;  // with one, no worker has a thread
  void *application_pool;
  uint32_t count;
  uint32_t fork_count;
  bool flush_denormals;
  _Atomic bool stopping;
  _Atomic bool cancelled;

  // Written by the caller.
  alignas(CACHE_LINE) event work_posted;
  uint64_t awaited;  // what `finished` is once the current step is done
  uint64_t caller_floats;
  alignas(CACHE_LINE) _Atomic bool in_call;
  bool (*poll)(void);
  uint64_t next_poll, polled_tasks;

  // Written by workers.
  alignas(CACHE_LINE) _Atomic uint64_t finished;  // tasks, ever, leaving out the caller's
  _Atomic uint64_t first_fault;                   // the task in the high half, its fault in the low
  event work_finished;

  worker workers[];
};

// ---- Waiting

static void notify(event *happened) {
  // As a write, this is ordered with the sleeper's: it sees our news, or we see its bit.
  uint32_t seen = atomic_fetch_add(happened, 0);
  if ((seen & 1) && atomic_compare_exchange_strong(happened, &seen, seen + 1)) {
    system_wake_all(happened);
  }
}

static inline void wait_until(bool (*ready)(worker *), worker *self, event *happened) {
  for (uint64_t since = 0;;) {
    for (int i = 0; i < SPINS_PER_CLOCK_READING; i++) {
      if (ready(self)) return;
      cpu_relax();
    }
    uint64_t now = system_nanoseconds();
    if (since == 0) since = now;
    if (now - since < SPIN_NS) continue;
    bool in_call = atomic_load_explicit(&self->pool->in_call, memory_order_relaxed);
    if (now - since < (in_call ? AWAKE_IN_CALL_NS : AWAKE_BETWEEN_CALLS_NS)) {
      system_yield();
      continue;
    }
    uint32_t seen = atomic_fetch_or(happened, 1) | 1;
    if (ready(self)) return;
    system_sleep(happened, seen);
    since = 0;
  }
}

static bool is_empty(uint64_t share) { return (uint32_t)share == share >> 32; }

static bool has_work(worker *self) {
  return !is_empty(atomic_load_explicit(&self->share, memory_order_relaxed)) ||
         atomic_load_explicit(&self->pool->stopping, memory_order_relaxed);
}

static bool step_is_done(worker *caller) {
  thread_pool *pool = caller->pool;
  return atomic_load_explicit(&pool->finished, memory_order_acquire) == pool->awaited;
}

// ---- Cancelling

void pool_set_cancelled(thread_pool *pool, bool cancelled) {
  // Writing takes the line from every worker, so a call does not clear what is clear.
  if (pool_is_cancelled(pool) == cancelled) return;
  atomic_store_explicit(&pool->cancelled, cancelled, memory_order_relaxed);
}

bool pool_is_cancelled(thread_pool *pool) {
  return atomic_load_explicit(&pool->cancelled, memory_order_relaxed);
}

void pool_set_poll(thread_pool *pool, bool (*poll)(void)) {
  pool->poll = poll;
  if (poll) pool->next_poll = system_coarse_nanoseconds() + POLL_INTERVAL_NS;
}

static void poll_if_due(thread_pool *pool) {
  if (system_coarse_nanoseconds() < pool->next_poll) return;
  cpu_restore_floats(pool->caller_floats);
  if (pool->poll()) {
    pool->poll = NULL;
    pool_set_cancelled(pool, true);
  }
  cpu_set_floats(pool->flush_denormals);
  pool->next_poll = system_coarse_nanoseconds() + POLL_INTERVAL_NS;
}

static inline void after_callers_task(thread_pool *pool) {
  if (pool->poll && ++pool->polled_tasks % TASKS_PER_CLOCK_READING == 0) poll_if_due(pool);
}

// ---- Working

// Returns a task of `owner`, or -1.
static int64_t claim(worker *owner, bool from_back) {
  uint64_t share = atomic_load_explicit(&owner->share, memory_order_relaxed);
  while (!is_empty(share)) {
    uint64_t rest = from_back ? share - (UINT64_C(1) << 32) : share + 1;
    if (atomic_compare_exchange_weak_explicit(&owner->share, &share, rest, memory_order_acquire,
                                              memory_order_relaxed)) {
      return from_back ? (int64_t)(rest >> 32) : (uint32_t)share;
    }
  }
  return -1;
}

static void record_fault(thread_pool *pool, int64_t task, int64_t fault) {
  uint64_t ours =
      (uint64_t)task << 32 | (fault > 0 && fault < INT32_MAX ? (uint32_t)fault : INT32_MAX);
  uint64_t first = atomic_load(&pool->first_fault);
  while (ours < first && !atomic_compare_exchange_weak(&pool->first_fault, &first, ours)) {
  }
}

// Runs tasks until none is left to claim, and returns how many it ran.
static uint64_t work(worker *self) {
  thread_pool *pool = self->pool;
  uint64_t ran = 0;
  int64_t previous = -1;
  worker *owner = self;
  do {
    for (int64_t task; (task = claim(owner, owner != self)) >= 0; previous = task, ran++) {
      if (pool_is_cancelled(pool)) continue;
      self->context.previous_task = previous;  // after the claim, so never between calls
      int64_t fault = pool->entry(&self->context, owner->step, task);
      if (fault) record_fault(pool, task, fault);
      if (self == pool->workers) after_callers_task(pool);
    }
    if (++owner == pool->workers + pool->count) owner = pool->workers;
  } while (owner != self);
  return ran;
}

static void serve(void *argument) {
  worker *self = argument;
  thread_pool *pool = self->pool;
  cpu_set_floats(pool->flush_denormals);
  for (;;) {
    wait_until(has_work, self, &pool->work_posted);
    if (atomic_load_explicit(&pool->stopping, memory_order_relaxed)) return;
    atomic_fetch_add_explicit(&pool->finished, work(self), memory_order_release);
    notify(&pool->work_finished);
  }
}

static void serve_once(void *argument, uint32_t index) {
  thread_pool *pool = argument;
  uint64_t floats = cpu_set_floats(pool->flush_denormals);
  work(&pool->workers[index]);
  cpu_restore_floats(floats);
}

static int64_t run_alone(thread_pool *pool, int64_t step, int64_t task_count) {
  castiron_context *context = &pool->workers[0].context;
  for (int64_t task = 0; task < task_count; task++) {
    context->previous_task = task - 1;
    int64_t fault = pool->entry(context, step, task);
    if (fault) return fault;
    after_callers_task(pool);
    if (pool_is_cancelled(pool)) break;
  }
  return 0;
}

int64_t pool_run(thread_pool *pool, int64_t step, int64_t task_count) {
  if (task_count <= 1 || pool->count == 1 || task_count > UINT32_MAX) {
    return run_alone(pool, step, task_count);
  }

  // Rounding up gives spare tasks to the caller, which starts first.
  uint64_t tasks = (uint64_t)task_count, begin = 0;
  for (uint32_t w = 0; w < pool->count; w++) {
    uint64_t end = (tasks * (w + 1) + pool->count - 1) / pool->count;
    if (end == begin) continue;
    pool->workers[w].step = step;
    atomic_store_explicit(&pool->workers[w].share, end << 32 | begin, memory_order_release);
    begin = end;
  }
  if (pool->parallel_for) {
    pool->parallel_for(pool->application_pool, serve_once, pool, pool->count);
  } else {
    notify(&pool->work_posted);
    pool->awaited += tasks - work(pool->workers);
    wait_until(step_is_done, pool->workers, &pool->work_finished);
  }

  uint64_t fault = atomic_load_explicit(&pool->first_fault, memory_order_relaxed);
  if (fault == NO_FAULT) return 0;
  atomic_store(&pool->first_fault, NO_FAULT);
  return (uint32_t)fault;
}

// ---- Starting and stopping

// After a fork, this also forgets a step that another of the parent's threads had under way.
static void start_workers(thread_pool *pool) {
  pool->fork_count = system_fork_count();
  pool->awaited = 0;
  atomic_store(&pool->finished, 0);
  atomic_store(&pool->first_fault, NO_FAULT);
  for (uint32_t w = 0; w < pool->count; w++) atomic_store(&pool->workers[w].share, 0);
  for (worker *each = pool->workers + 1; each < pool->workers + pool->count; each++) {
    each->started = !pool->parallel_for && system_start_thread(&each->thread, serve, each);
  }
}

thread_pool *pool_create(const castiron_options *options, castiron_entry *entry,
                         bool flush_denormals) {
  size_t bytes = sizeof(thread_pool) + options->threads * sizeof(worker);
  region memory;
  if (system_allocate(&memory, bytes, "the threads", NULL) != CASTIRON_OK) return NULL;
  thread_pool *pool = (thread_pool *)memory.start;
  pool->memory = memory;
  pool->entry = entry;
  pool->parallel_for = options->parallel_for;
  pool->application_pool = options->pool;
  pool->count = (uint32_t)options->threads;
  pool->flush_denormals = flush_denormals;
  for (uint32_t w = 0; w < pool->count; w++) pool->workers[w].pool = pool;
  start_workers(pool);
  return pool;
}

void pool_set_context(thread_pool *pool, const castiron_context *context, uint64_t scratch_stride) {
  for (uint32_t w = 0; w < pool->count; w++) {
    pool->workers[w].context = *context;
    pool->workers[w].context.scratch += w * scratch_stride;
  }
}

void pool_set_entry(thread_pool *pool, castiron_entry *entry) { pool->entry = entry; }

void pool_free(thread_pool *pool) {
  if (!pool) return;
  if (pool->fork_count == system_fork_count()) {
    atomic_store(&pool->stopping, true);
    notify(&pool->work_posted);
    for (uint32_t w = 1; w < pool->count; w++) {
      if (pool->workers[w].started) system_join_thread(&pool->workers[w].thread);
    }
  }
  system_release(pool->memory);
}

void pool_begin_call(thread_pool *pool) {
  if (pool->fork_count != system_fork_count()) start_workers(pool);
  atomic_store_explicit(&pool->in_call, true, memory_order_relaxed);
  pool->caller_floats = cpu_set_floats(pool->flush_denormals);
}

void pool_end_call(thread_pool *pool) {
  cpu_restore_floats(pool->caller_floats);
  atomic_store_explicit(&pool->in_call, false, memory_order_relaxed);
}
