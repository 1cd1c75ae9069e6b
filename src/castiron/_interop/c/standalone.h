// Runs a method's steps on the caller's thread. It is all the runtime that exported code has.
#ifndef CASTIRON_STANDALONE_H
#define CASTIRON_STANDALONE_H

#include "call.h"

typedef struct {
  castiron_entry *entry;
  int64_t first_step, step_count;
  const char *const *layers;  // for each step, what starts its messages
  const char *const *faults;  // by number
} castiron_steps;

static inline char *castiron_append(char *end, const char *text) {
  while ((*end = *text++)) end++;
  return end;
}

// Returns 0, or a fault that it explains in `message`, which has room for any layer and fault.
static inline int64_t castiron_run_steps(const castiron_steps *steps, castiron_context context,
                                         char *message) {
  int64_t next = 0;
  context.size = sizeof context;
  context.next_step = &next;
  while (next < steps->step_count) {
    int64_t step = next++, number = steps->first_step + step;
    int64_t tasks = steps->entry(&context, number, CASTIRON_COUNT_TASKS);
    for (int64_t task = 0; task < tasks; task++) {
      context.previous_task = task - 1;
      int64_t fault = steps->entry(&context, number, task) % CASTIRON_INPUT_FAULT;
      if (!fault) continue;
      castiron_append(castiron_append(message, steps->layers[step]), steps->faults[fault]);
      return fault;
    }
  }
  return 0;
}

#endif
