// Runs the tasks of a program's last call again on this thread, and times each.
#include <time.h>

#include "cpu.h"
#include "program.h"

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

CASTIRON_API int64_t count_tasks(const castiron_program *program, int64_t step) {
  const shared_model *model = program->model;
  return model->entry(&program->context, model->routines->entry_step + step, CASTIRON_COUNT_TASKS);
}

// For a method that does not branch. With `afresh`, no task may use what the one before it left in
// scratch. Returns a fault, or 0.
CASTIRON_API int64_t time_tasks(const castiron_program *program, bool afresh, double *seconds) {
  const shared_model *model = program->model;
  castiron_context context = program->context;
  uint64_t floats = cpu_set_floats(true);
  int64_t fault = 0;
  for (int64_t step = 0; step < model->routines->layer_count; step++) {
    int64_t count = count_tasks(program, step);
    double start = now();
    for (int64_t task = 0; task < count && !fault; task++) {
      context.previous_task = afresh ? -1 : task - 1;
      fault = model->entry(&context, model->routines->entry_step + step, task);
      double end = now();
      *seconds++ = end - start;
      start = end;
    }
  }
  cpu_restore_floats(floats);
  return fault;
}
