#include "job.h"

#include <stdlib.h>
#include <string.h>

#include "elements.h"
#include "host.h"
#include "text.h"

bool job_start(runner_job *job, castiron_program *program, uint32_t index) {
  const castiron_method *method = castiron_get_method(program, index);
  uint32_t ports = method->input_count + method->output_count;
  *job = (runner_job){program, method, {.size = sizeof job->call, .method = index}, NULL};
  // One more than needed, since calloc may return NULL for none.
  job->call.tensors = calloc(ports + 1, sizeof *job->call.tensors);
  job->originals = calloc(ports + 1, sizeof *job->originals);
  if (!job->call.tensors || !job->originals) return text_complain("out of memory");
  job->call.tensor_count = ports;
  for (uint32_t i = 0; i < ports; i++) {
    const castiron_port *port = job_port(job, i);
    int64_t *shape = job->call.tensors[i].shape = calloc(port->rank + 1, sizeof *shape);
    if (!shape) return text_complain("out of memory");
    for (uint32_t axis = 0; axis < port->rank; axis++) shape[axis] = port->dims[axis].upper;
  }
  return true;
}

void job_free(runner_job *job) {
  for (uint32_t i = 0; i < job->call.tensor_count; i++) {
    host_free(job->call.tensors[i].data);
    free(job->call.tensors[i].shape);
    free(job->originals[i]);
  }
  free(job->call.tensors);
  free(job->originals);
}

uint64_t job_count(const runner_job *job, uint32_t port) {
  return element_count(job->call.tensors[port].shape, job_port(job, port)->rank);
}

bool job_fits(const castiron_port *port, const int64_t *shape) {
  for (uint32_t axis = 0; axis < port->rank; axis++) {
    if (shape[axis] < port->dims[axis].lower || shape[axis] > port->dims[axis].upper) return false;
  }
  return true;
}

bool job_allocate(runner_job *job, uint32_t index) {
  enum { LINE = 64 };
  const castiron_port *port = job_port(job, index);
  castiron_tensor *tensor = &job->call.tensors[index];
  uint64_t count = job_count(job, index);
  if (count < INT64_MAX / port->element_bytes) {
    tensor->bytes = count * port->element_bytes;
    tensor->data = host_allocate(LINE, tensor->bytes / LINE * LINE + LINE);
  }
  return tensor->data || text_complain("out of memory for '%s', of shape %s", port->name,
                                       text_of_shape(tensor->shape, port->rank).text);
}

bool job_bind(runner_job *job) {
  castiron_message message;
  if (castiron_bind(job->program, &job->call, &message)) return text_complain("%s", message.text);
  for (uint32_t i = 0; i < job->call.tensor_count; i++) {
    const castiron_tensor *tensor = &job->call.tensors[i];
    if (i >= job->method->input_count) {
      if (!job_allocate(job, i)) return false;
    } else if (job_port(job, i)->written) {
      if (!(job->originals[i] = malloc(tensor->bytes + 1))) return text_complain("out of memory");
      memcpy(job->originals[i], tensor->data, tensor->bytes);
    }
  }
  return true;
}

bool job_run(runner_job *job) {
  for (uint32_t i = 0; i < job->method->input_count; i++) {
    const castiron_tensor *tensor = &job->call.tensors[i];
    if (job->originals[i]) memcpy(tensor->data, job->originals[i], tensor->bytes);
  }
  castiron_message message;
  return castiron_run(job->program, &job->call, &message) == CASTIRON_OK ||
         text_complain("%s", message.text);
}
