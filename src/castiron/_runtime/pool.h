// Runs the tasks of one step on several threads. The caller is worker 0.
#pragma once

#include <stdbool.h>

#include "call.h"
#include "castiron.h"

typedef struct thread_pool thread_pool;

// Of `options`, it reads the threads, which may not be 0, and the application's pool.
// Returns NULL when out of memory. If a thread cannot be started, the others do its work.
thread_pool *pool_create(const castiron_options *options, castiron_entry *entry,
                         bool flush_denormals);
// Worker w gets a copy of `context` whose scratch is w * `scratch_stride` bytes further on.
void pool_set_context(thread_pool *pool, const castiron_context *context, uint64_t scratch_stride);
// Has workers call `entry` from now on. It is for between steps.
void pool_set_entry(thread_pool *pool, castiron_entry *entry);
// Accepts NULL.
void pool_free(thread_pool *pool);

// These two enclose the steps of a call. Between them, idle workers stay awake for longer, and the
// caller's floating-point mode is the workers'.
void pool_begin_call(thread_pool *pool);
void pool_end_call(thread_pool *pool);

// A cancelled pool leaves tasks out, though never a step's only one. This is async-signal-safe.
void pool_set_cancelled(thread_pool *pool, bool cancelled);
bool pool_is_cancelled(thread_pool *pool);

// Has the caller call `poll` between its tasks, ten times a second and in its own floating-point
// mode, and cancel if that returns true. NULL ends this. It is not for an application's pool.
void pool_set_poll(thread_pool *pool, bool (*poll)(void));

// Returns 0, or the fault of the lowest task that had one.
int64_t pool_run(thread_pool *pool, int64_t step, int64_t task_count);
