// Runs the tasks of one step on several threads. The caller is worker 0.
#ifndef CASTIRON_POOL_H
#define CASTIRON_POOL_H

#include <stdbool.h>

#include "call.h"

typedef struct thread_pool thread_pool;

// Worker w gets a copy of `context` whose scratch is w * `scratch_stride` bytes further on.
// Returns NULL when out of memory. If a thread cannot be started, the others do its work.
thread_pool *pool_create(uint32_t threads, castiron_entry *entry, const castiron_context *context,
                         uint64_t scratch_stride, bool flush_denormals);
// Accepts NULL.
void pool_free(thread_pool *pool);

// These two enclose the steps of a call. Between them, idle workers stay awake for longer, and the
// caller's floating-point mode is the workers'.
void pool_begin_call(thread_pool *pool);
void pool_end_call(thread_pool *pool);

// Returns 0, or the fault of the lowest task that had one.
int64_t pool_run(thread_pool *pool, int64_t step, int64_t task_count);

#endif
