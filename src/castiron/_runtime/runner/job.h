// One method of a program, with a buffer for each of its ports. Each failure is printed.
#pragma once

#include <stdbool.h>

#include "castiron.h"

typedef struct {
  castiron_program *program;
  const castiron_method *method;
  castiron_call call;
  void **originals;  // of the inputs that the method writes, so that each run starts from them
} runner_job;

// Each shape starts at its upper bound. `job_free` must follow, after a failure too.
bool job_start(runner_job *job, castiron_program *program, uint32_t method);
void job_free(runner_job *job);

// Allocates a port's buffer for its present shape.
bool job_allocate(runner_job *job, uint32_t port);
// Once the inputs are filled, allocates the outputs.
bool job_bind(runner_job *job);
bool job_run(runner_job *job);

static inline const castiron_port *job_port(const runner_job *job, uint32_t port) {
  return castiron_get_port(job->program, job->call.method, port);
}

// The elements in a port's present shape.
uint64_t job_count(const runner_job *job, uint32_t port);
bool job_fits(const castiron_port *port, const int64_t *shape);
