// The parts of a call that a batch of calls also needs.
#pragma once

#include "program.h"

// A checked call, and the parts of the model that it names.
typedef struct {
  castiron_program *program;
  castiron_call call;
  const castiron_method *method;
  const castiron_port *ports;
  const routine_record *routine;
  castiron_message *message;
} active_call;

castiron_status call_begin(active_call *active, castiron_program *program,
                           const castiron_call *given, castiron_message *message);
// Runs the binding step, and takes the caller's buffers.
castiron_status call_bind(const active_call *active);
// Makes `step` the current one. The program's `next_step` is then the one after it.
castiron_status call_count_tasks(const active_call *active, int64_t step, int64_t *tasks);
// Checks how `step` went. `fault` is what `pool` returned for it.
castiron_status call_end_step(const active_call *active, thread_pool *pool, int64_t step,
                              int64_t fault);
// Gives the caller the outputs' shapes, as they are after `step`.
castiron_status call_write_shapes(const active_call *active, int64_t step);
