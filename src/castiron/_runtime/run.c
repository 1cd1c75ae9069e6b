// One call: binding sizes, checking buffers and running steps.
#include "run.h"

#include <inttypes.h>
#include <string.h>

#include "gpu_call.h"
#include "message.h"

// ---- Messages

static const char *role(const active_call *active, uint32_t port) {
  return port < active->method->input_count ? "input" : "output";
}

static void append_shape(castiron_message *message, const int64_t *shape, uint32_t rank) {
  message_append(message, "[");
  for (uint32_t i = 0; i < rank; i++)
    message_append(message, "%s%" PRId64, i ? ", " : "", shape[i]);
  message_append(message, "]");
}

static castiron_status wrong_shape(const castiron_port *port, const int64_t *shape,
                                   castiron_message *message) {
  fail(message, CASTIRON_BAD_INPUT, "input '%s' needs shape [", port->name);
  for (uint32_t i = 0; i < port->rank; i++) {
    const castiron_dim *dim = &port->dims[i];
    message_append(message, "%s", i ? ", " : "");
    if (dim->lower != dim->upper) {
      message_append(message, "%s%s%" PRId64 "..", dim->name, dim->name[0] ? "=" : "", dim->lower);
    }
    message_append(message, "%" PRId64, dim->upper);
  }
  message_append(message, "], got ");
  append_shape(message, shape, port->rank);
  return CASTIRON_BAD_INPUT;
}

static const char *fault_text(const active_call *active, int64_t fault) {
  if (fault < 1 || fault > active->routine->fault_count) return "an unknown fault";
  return tables_item(&active->program->model->tables,
                     active->routine->first_fault + (uint64_t)fault - 1);
}

static castiron_status sizes_refused(const active_call *active, int64_t fault) {
  fail(active->message, CASTIRON_BAD_INPUT, "%s", fault_text(active, fault));
  const int64_t *sizes = active->program->sizes;
  for (uint32_t i = 0; i < active->method->input_count; sizes += active->ports[i++].rank) {
    message_append(active->message, "%s'%s' ", i ? ", " : "; got ", active->ports[i].name);
    append_shape(active->message, sizes, active->ports[i].rank);
  }
  return CASTIRON_BAD_INPUT;
}

static castiron_status step_failed(const active_call *active, int64_t step, const char *reason) {
  const castiron_layer *layer =
      &active->program->model->layers[active->routine->first_layer + step];
  const char *module = layer->module, *source = layer->source;
  fail(active->message, CASTIRON_FAULT, "%s", module[0] ? module : active->method->name);
  if (source[0]) message_append(active->message, " (%s)", source);
  message_append(active->message, ": %s", reason);
  return CASTIRON_FAULT;
}

static castiron_status step_faulted(const active_call *active, int64_t step, int64_t fault) {
  int64_t condition = fault > 0 ? fault - CASTIRON_INPUT_FAULT : 0;
  if (condition >= 1 && condition <= active->routine->fault_count) {
    step_failed(active, step, fault_text(active, condition));
    return CASTIRON_BAD_INPUT;
  }
  return step_failed(active, step, fault_text(active, fault));
}

static castiron_status check_not_cancelled(const active_call *active, thread_pool *pool) {
  if (!pool_is_cancelled(pool)) return CASTIRON_OK;
  return fail(active->message, CASTIRON_CANCELLED, "the call was cancelled");
}

// ---- Sizes and buffers

castiron_status call_begin(active_call *active, castiron_program *program,
                           const castiron_call *given, castiron_message *message) {
  if (!program || !given) return fail(message, CASTIRON_BAD_INPUT, "the program or call is null");
  castiron_call call;
  TRY(read_sized_struct(&call, sizeof call, given, message));
  const shared_model *model = program->model;
  if (call.method >= model->tables.method_count) {
    return fail(message, CASTIRON_BAD_INPUT, "there is no method %" PRIu32 "; the last is %" PRIu64,
                call.method, model->tables.method_count - 1);
  }
  const castiron_method *method = &model->methods[call.method];
  uint32_t count = call.tensors ? call.tensor_count : 0;
  if (call.tensor_count != model_port_count(model, call.method) || count != call.tensor_count) {
    return fail(message, CASTIRON_BAD_INPUT,
                "%s needs %" PRIu32 " input and %" PRIu32 " output tensors, got %" PRIu32 " in all",
                method->name, method->input_count, method->output_count, count);
  }
  *active = (active_call){
      program, call, method, model_ports(model, call.method), &model->routines[call.method],
      message};
  return CASTIRON_OK;
}

static castiron_status read_shapes(const active_call *active) {
  int64_t *size = active->program->sizes;
  for (uint32_t i = 0; i < active->call.tensor_count; i++) {
    const castiron_port *port = &active->ports[i];
    const int64_t *shape = active->call.tensors[i].shape;
    bool is_given = shape && i < active->method->input_count;
    for (uint32_t axis = 0; axis < port->rank; axis++, size++) {
      const castiron_dim *dim = &port->dims[axis];
      if (!shape && dim->lower != dim->upper) {
        return fail(active->message, CASTIRON_BAD_INPUT,
                    "%s '%s' is dynamic, so it needs a `shape`", role(active, i), port->name);
      }
      *size = is_given ? shape[axis] : dim->upper;
      if (*size < dim->lower || *size > dim->upper) {
        return wrong_shape(port, shape, active->message);
      }
    }
  }
  return CASTIRON_OK;
}

// They never exceed their bounds, nor, after the binding step, what that step allowed: the caller
// reads its buffers by them.
castiron_status call_write_shapes(const active_call *active, int64_t step) {
  const int64_t *size = active->program->sizes;
  int64_t *bound = active->program->bound_sizes;
  for (uint32_t i = 0; i < active->call.tensor_count; i++) {
    const castiron_port *port = &active->ports[i];
    int64_t *shape = i < active->method->input_count ? NULL : active->call.tensors[i].shape;
    for (uint32_t axis = 0; axis < port->rank; axis++, size++, bound++) {
      if (*size < 0 || *size > (step == 0 ? port->dims[axis].upper : *bound)) {
        step_failed(active, step, "the compiled code gave a size out of bounds to ");
        message_append(active->message, "'%s'", port->name);
        return CASTIRON_FAULT;
      }
      *bound = *size;
      if (shape) shape[axis] = *size;
    }
  }
  return CASTIRON_OK;
}

// The system would let such a call start, and then kill the process.
static castiron_status check_memory(const active_call *active) {
  castiron_program *program = active->program;
  uint64_t needed = (uint64_t)program->working_bytes;
  if (needed > program->machine_bytes) {
    program->machine_bytes =
        program->gpu ? program->gpu->model->memory_bytes : system_usable_memory("");
  }
  if (needed <= program->machine_bytes) return CASTIRON_OK;
  fail(active->message, CASTIRON_BAD_INPUT,
       "a call of these sizes needs %" PRIu64 " MiB of memory, and the %s %" PRIu64, needed >> 20,
       program->gpu ? "GPU has" : "process can have", program->machine_bytes >> 20);
  append_dynamic_dims(active->message, program->model, active->call.method, program->sizes);
  return CASTIRON_BAD_INPUT;
}

static castiron_status bind_sizes(const active_call *active) {
  TRY(read_shapes(active));
  active->program->next_step = 1;
  active->program->working_bytes = 0;
  int64_t fault = pool_run(active->program->pool, active->routine->entry_step, 1);
  if (fault) return sizes_refused(active, fault);
  TRY(check_memory(active));
  return call_write_shapes(active, 0);
}

static castiron_status take_buffers(const active_call *active) {
  const int64_t *sizes = active->program->sizes;
  for (uint32_t i = 0; i < active->call.tensor_count; sizes += active->ports[i++].rank) {
    const castiron_port *port = &active->ports[i];
    const castiron_tensor *tensor = &active->call.tensors[i];
    uint64_t needed = port_bytes(port, sizes), given = tensor->data ? tensor->bytes : 0;
    if (active->call.on_device && active->call.on_device[i] && !active->program->gpu) {
      return fail(active->message, CASTIRON_BAD_INPUT,
                  "%s '%s' is on a GPU, and the program runs on the CPU, as %s code",
                  role(active, i), port->name, active->program->info.target);
    }
    if (given < needed) {
      return fail(active->message, CASTIRON_BAD_INPUT,
                  "%s '%s' needs %" PRIu64 " bytes, got %" PRIu64, role(active, i), port->name,
                  needed, given);
    }
    if (needed > 0 && (uintptr_t)tensor->data % port->element_bytes != 0) {
      return fail(active->message, CASTIRON_BAD_INPUT,
                  "%s '%s' must be aligned to %" PRIu32 " bytes", role(active, i), port->name,
                  port->element_bytes);
    }
    active->program->ports[i] = tensor->data;
  }
  return CASTIRON_OK;
}

castiron_status call_bind(const active_call *active) {
  TRY(bind_sizes(active));
  return take_buffers(active);
}

castiron_status castiron_bind(castiron_program *program, const castiron_call *call,
                              castiron_message *message) {
  active_call active;
  TRY(call_begin(&active, program, call, message));
  TRY(bind_sizes(&active));
  const int64_t *sizes = program->sizes;
  for (uint32_t i = 0; i < active.call.tensor_count; sizes += active.ports[i++].rank) {
    if (i >= active.method->input_count) {
      active.call.tensors[i].bytes = port_bytes(&active.ports[i], sizes);
    }
  }
  return CASTIRON_OK;
}

// ---- Steps

castiron_status call_count_tasks(const active_call *active, int64_t step, int64_t *tasks) {
  castiron_program *program = active->program;
  int64_t number = active->routine->entry_step + step;
  program->next_step = step + 1;
  *tasks = program->model->entry(&program->context, number, CASTIRON_COUNT_TASKS);
  if (*tasks < 0) return step_failed(active, step, "the compiled code cannot count its tasks");
  return CASTIRON_OK;
}

castiron_status call_end_step(const active_call *active, thread_pool *pool, int64_t step,
                              int64_t fault) {
  castiron_program *program = active->program;
  if (program->regions.failed) {
    program->regions.failed = false;
    return step_failed(active, step, regions_reason(&program->regions));
  }
  TRY(check_not_cancelled(active, pool));
  if (fault) return step_faulted(active, step, fault);
  if (program->next_step < 1 || program->next_step > active->routine->layer_count) {
    return step_failed(active, step, "the compiled code branched out of its method");
  }
  return CASTIRON_OK;
}

static castiron_status run_step(const active_call *active, int64_t step) {
  thread_pool *pool = active->program->pool;
  int64_t tasks;
  TRY(call_count_tasks(active, step, &tasks));
  return call_end_step(active, pool, step,
                       pool_run(pool, active->routine->entry_step + step, tasks));
}

static void add_time(uint64_t *total, uint64_t *since) {
  uint64_t now = system_nanoseconds();
  *total += now - *since;
  *since = now;
}

static castiron_status run_steps(const active_call *active, uint64_t since) {
  uint64_t *times = active->call.step_nanoseconds;
  if (times) add_time(&times[0], &since);
  int64_t step = 0;
  while (active->program->next_step < active->routine->layer_count) {
    step = active->program->next_step;
    TRY(run_step(active, step));
    if (times) add_time(&times[step], &since);
  }
  return call_write_shapes(active, step);
}

// ---- Steps on a GPU

static gpu_ports ports_for_gpu(const active_call *active) {
  return (gpu_ports){&active->call, active->ports, active->method->input_count,
                     active->program->sizes, active->program->ports};
}

static castiron_status run_gpu_step(const active_call *active, int64_t step) {
  gpu_program *gpu = active->program->gpu;
  gpu->step = active->routine->first_layer + (uint64_t)step;
  gpu->kernel_nanoseconds = 0;
  gpu->has_copied = false;
  castiron_status status = run_step(active, step);
  if (gpu->failure == CASTIRON_OK) return status;
  if (active->message) *active->message = gpu->why;
  return gpu->failure;
}

// The copies of inputs and results count as the binding step's time.
static castiron_status run_gpu_steps(const active_call *active, uint64_t since) {
  gpu_program *gpu = active->program->gpu;
  uint64_t *times = active->call.step_nanoseconds;
  gpu_ports ports = ports_for_gpu(active);
  TRY(gpu_ports_send(gpu, &ports, active->message));
  if (times) {
    TRY(gpu_program_wait(gpu, active->message));
    add_time(&times[0], &since);
  }
  int64_t step = 0;
  while (active->program->next_step < active->routine->layer_count) {
    step = active->program->next_step;
    TRY(run_gpu_step(active, step));
    if (!times) continue;
    uint64_t on_host = 0;
    add_time(&on_host, &since);
    times[step] += gpu->kernel_nanoseconds && !gpu->has_copied ? gpu->kernel_nanoseconds : on_host;
  }
  TRY(call_write_shapes(active, step));
  TRY(gpu_call_finish(gpu, &ports, active->message));
  if (times) add_time(&times[0], &since);
  return check_not_cancelled(active, active->program->pool);
}

static castiron_status end_on_gpu(const active_call *active, castiron_status status) {
  gpu_program *gpu = active->program->gpu;
  gpu_call_end(gpu, status);
  if (gpu->fault == GPU_NO_FAULT) return status;
  int64_t step = (int64_t)(gpu->fault >> 32);
  return step_faulted(active, step < active->routine->layer_count ? step : 0, (uint32_t)gpu->fault);
}

// ---- Calls

static castiron_status run_call(const active_call *active) {
  uint64_t *times = active->call.step_nanoseconds, since = 0;
  if (times) {
    memset(times, 0, active->routine->layer_count * sizeof *times);
    since = system_nanoseconds();
  }
  TRY(call_bind(active));
  gpu_program *gpu = active->program->gpu;
  if (!gpu) return run_steps(active, since);
  TRY(gpu_call_begin(gpu, &active->call, times ? GPU_TIMED : GPU_IN_GRAPHS, active->message));
  return end_on_gpu(active, run_gpu_steps(active, since));
}

castiron_status castiron_run(castiron_program *program, const castiron_call *call,
                             castiron_message *message) {
  active_call active;
  TRY(call_begin(&active, program, call, message));
  pool_set_cancelled(program->pool, false);
  pool_begin_call(program->pool);
  castiron_status status = run_call(&active);
  pool_end_call(program->pool);
  return status;
}

static castiron_status run_only(const active_call *active, int64_t step) {
  if (step == 0) TRY(call_bind(active));
  gpu_program *gpu = active->program->gpu;
  if (!gpu) return step == 0 ? CASTIRON_OK : run_step(active, step);
  TRY(gpu_call_begin(gpu, &active->call, GPU_ONE_BY_ONE, active->message));
  gpu_ports ports = ports_for_gpu(active);
  castiron_status status =
      step == 0 ? gpu_ports_send(gpu, &ports, active->message) : run_gpu_step(active, step);
  return end_on_gpu(active, status == CASTIRON_OK ? gpu_call_settle(gpu, active->message) : status);
}

castiron_status run_one_step(castiron_program *program, const castiron_call *call, int64_t step,
                             castiron_message *message) {
  active_call active;
  TRY(call_begin(&active, program, call, message));
  pool_begin_call(program->pool);
  castiron_status status = run_only(&active, step);
  pool_end_call(program->pool);
  return status;
}

void castiron_cancel(castiron_program *program) {
  if (program) pool_set_cancelled(program->pool, true);
}
