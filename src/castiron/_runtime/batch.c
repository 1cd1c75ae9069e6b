// Calls of one method by several clones, run in step. Each keeps its own state, ports and sizes.
//
// A worker runs a task for one call after another, so only the first waits for the task's weights.
// The code is that of a single call, and so are the results.
#include "message.h"
#include "run.h"

// With fewer tasks than this for each thread, a step's calls are shared out as well.
enum { TASKS_FOR_A_THREAD = 2 };

// The calls that are at one step. They form `groups`, each of which has `most_tasks` tasks.
struct batch_step {
  int64_t count, groups, most_tasks;
  const active_call *calls[CASTIRON_MOST_CALLS];
  char *arenas[CASTIRON_MOST_CALLS];
  int64_t tasks[CASTIRON_MOST_CALLS];
};

// Stands in for the model's entry. `worker` is one of the host's contexts.
static CASTIRON_CALL int64_t run_group(const castiron_context *worker, int64_t step,
                                       int64_t number) {
  const castiron_program *host = worker->runtime;
  const struct batch_step *at = host->batch_step;
  int64_t group = number / at->most_tasks, task = number % at->most_tasks;
  int64_t first = group * at->count / at->groups, end = (group + 1) * at->count / at->groups;
  int64_t previous = worker->previous_task - group * at->most_tasks;
  castiron_call_batch batch = {.count = end - first, .arenas = at->arenas + first};
  batch.previous_task = previous >= 0 && previous < at->tasks[first] ? previous : -1;
  for (int64_t i = first; i < end; i++, batch.index++) {
    if (task >= at->tasks[i]) continue;
    castiron_context context = at->calls[i]->program->context;
    context.arena = at->arenas[i];
    context.scratch = worker->scratch;
    context.previous_task = batch.count == 1 ? batch.previous_task : -1;
    context.batch = batch.count == 1 ? NULL : &batch;
    int64_t fault = host->model->entry(&context, step, task);
    if (fault) return fault;
  }
  return 0;
}

static castiron_status run_step(castiron_program *host, struct batch_step *at, int64_t step) {
  at->most_tasks = 0;
  for (int64_t i = 0; i < at->count; i++) {
    TRY(call_count_tasks(at->calls[i], step, &at->tasks[i]));
    if (at->tasks[i] > at->most_tasks) at->most_tasks = at->tasks[i];
  }
  int64_t wanted = host->info.threads == 1 ? 1 : TASKS_FOR_A_THREAD * (int64_t)host->info.threads;
  for (at->groups = 1; at->groups < at->count && at->groups * at->most_tasks < wanted;) {
    at->groups++;
  }
  host->batch_step = at;
  int64_t number = at->calls[0]->routine->entry_step + step;
  int64_t fault = pool_run(host->pool, number, at->groups * at->most_tasks);
  for (int64_t i = 0; i < at->count; i++) TRY(call_end_step(at->calls[i], host->pool, step, fault));
  return CASTIRON_OK;
}

// Where calls have branched apart, those that are furthest behind go first, so that they meet
// again.
static castiron_status run_steps(castiron_program *host, const active_call *calls, uint32_t count) {
  int64_t end = calls->routine->layer_count;
  for (int64_t last = 0;;) {
    int64_t step = end;
    for (uint32_t i = 0; i < count; i++) {
      if (calls[i].program->next_step < step) step = calls[i].program->next_step;
    }
    if (step == end) {
      for (uint32_t i = 0; i < count; i++) TRY(call_write_shapes(&calls[i], last));
      return CASTIRON_OK;
    }
    struct batch_step at;
    at.count = 0;
    for (uint32_t i = 0; i < count; i++) {
      if (calls[i].program->next_step != step) continue;
      at.arenas[at.count] = (count == 1 ? host : calls[i].program)->context.arena;
      at.calls[at.count++] = &calls[i];
    }
    TRY(run_step(host, &at, last = step));
  }
}

static castiron_status run_together(castiron_program *host, castiron_program *const *programs,
                                    const castiron_call *const *calls, uint32_t count,
                                    castiron_message *message) {
  active_call active[CASTIRON_MOST_CALLS];
  for (uint32_t i = 0; i < count; i++) {
    TRY(call_begin(&active[i], programs[i], calls[i], message));
    if (active[i].call.method != active[0].call.method) {
      return fail(message, CASTIRON_BAD_INPUT, "the calls of a batch must be of one method");
    }
    TRY(call_bind(&active[i]));
  }
  pool_set_entry(host->pool, run_group);
  castiron_status status = run_steps(host, active, count);
  pool_set_entry(host->pool, host->model->entry);
  return status;
}

static castiron_status check_programs(const castiron_program *host,
                                      castiron_program *const *programs, uint32_t count,
                                      castiron_message *message) {
  for (uint32_t i = 0; i < count; i++) {
    if (!programs[i] || programs[i]->model != host->model) {
      return fail(message, CASTIRON_BAD_INPUT, "a batch's programs must be clones of its host");
    }
    for (uint32_t j = 0; j < i; j++) {
      bool share_arena = programs[i]->context.arena == programs[j]->context.arena;
      if (programs[i] == programs[j] || (share_arena && programs[i]->context.arena)) {
        return fail(message, CASTIRON_BAD_INPUT,
                    "each call of a batch needs a program and an arena of its own");
      }
    }
  }
  return CASTIRON_OK;
}

castiron_status castiron_run_batch(castiron_program *host, castiron_program *const *programs,
                                   const castiron_call *const *calls, uint32_t count,
                                   castiron_message *message) {
  if (!host || (count && (!programs || !calls))) {
    return fail(message, CASTIRON_BAD_INPUT, "%s got a null pointer", __func__);
  }
  TRY(check_programs(host, programs, count, message));
  if (host->gpu || host->regions.count) {
    for (uint32_t i = 0; i < count; i++) TRY(castiron_run(programs[i], calls[i], message));
    return CASTIRON_OK;
  }
  castiron_status status = CASTIRON_OK;
  pool_set_cancelled(host->pool, false);
  pool_begin_call(host->pool);
  for (uint32_t done = 0, some; done < count && status == CASTIRON_OK; done += some) {
    uint32_t turns = (count - done - 1) / CASTIRON_MOST_CALLS + 1;
    some = (count - done) / turns;
    status = run_together(host, programs + done, calls + done, some, message);
  }
  pool_end_call(host->pool);
  return status;
}
