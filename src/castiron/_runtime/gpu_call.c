#include "gpu_call.h"

#include <string.h>

#include "program.h"

// ---- Launches and copies

static castiron_status launch_alone(gpu_program *gpu, const castiron_launch *launch,
                                    castiron_message *message) {
  const gpu_device *device = gpu->device;
  bool is_timed = gpu->launching == GPU_TIMED;
  cuda_kernel_node node;
  TRY(gpu_graphs_node(&gpu->graphs, launch, &node, message));
  if (is_timed) TRY(CUDA(device, message, cuEventRecord, gpu->before, gpu->stream));
  TRY(CUDA(device, message, cuLaunchKernel, node.function, node.grid[0], 1, 1, node.block[0], 1, 1,
           node.shared_bytes, gpu->stream, node.arguments, NULL));
  if (!is_timed) return CASTIRON_OK;
  float milliseconds = 0;
  TRY(CUDA(device, message, cuEventRecord, gpu->after, gpu->stream));
  TRY(CUDA(device, message, cuEventSynchronize, gpu->after));
  TRY(CUDA(device, message, cuEventElapsedTime, &milliseconds, gpu->before, gpu->after));
  if (milliseconds > 0) gpu->kernel_nanoseconds += (uint64_t)(milliseconds * 1e6);
  return CASTIRON_OK;
}

static castiron_status flush(gpu_program *gpu, castiron_message *message) {
  return gpu_graphs_flush(&gpu->graphs, gpu->stream, message);
}

castiron_status gpu_call_settle(gpu_program *gpu, castiron_message *message) {
  TRY(flush(gpu, message));
  if (!gpu->may_have_faulted) return gpu_program_wait(gpu, message);
  TRY(CUDA(gpu->device, message, cuMemcpyDtoHAsync_v2, gpu->fault_copy, gpu->flags.start,
           sizeof *gpu->fault_copy, gpu->stream));
  TRY(gpu_program_wait(gpu, message));
  gpu->may_have_faulted = false;
  gpu->fault = *gpu->fault_copy;
  return gpu->fault == GPU_NO_FAULT ? CASTIRON_OK : CASTIRON_FAULT;
}

castiron_status gpu_call_read(gpu_program *gpu, void *to, const void *from, uint64_t bytes,
                              castiron_message *message) {
  if (bytes == 0) return gpu_call_settle(gpu, message);
  TRY(flush(gpu, message));
  TRY(gpu_program_reserve_pinned(gpu, bytes, message));
  TRY(CUDA(gpu->device, message, cuMemcpyDtoHAsync_v2, gpu->pinned, (uintptr_t)from, bytes,
           gpu->stream));
  TRY(gpu_call_settle(gpu, message));
  memcpy(to, gpu->pinned, bytes);
  return CASTIRON_OK;
}

static castiron_status write_to_device(gpu_program *gpu, void *to, const void *from, uint64_t bytes,
                                       castiron_message *message) {
  TRY(gpu_call_settle(gpu, message));
  TRY(gpu_program_reserve_pinned(gpu, bytes, message));
  return gpu_program_upload(gpu, (uintptr_t)to, from, bytes, 0, message);
}

// ---- What the model's code calls

static gpu_program *gpu_of(void *runtime) { return ((castiron_program *)runtime)->gpu; }

static int64_t result_for_code(gpu_program *gpu, castiron_status status) {
  if (status == CASTIRON_OK) return 0;
  gpu->failure = status;
  return -1;
}

static CASTIRON_CALL int64_t on_launch(void *runtime, const castiron_launch *launch) {
  gpu_program *gpu = gpu_of(runtime);
  if (launch->may_fault) gpu->may_have_faulted = true;
  if (gpu->launching != GPU_IN_GRAPHS)
    return result_for_code(gpu, launch_alone(gpu, launch, &gpu->why));
  return result_for_code(
      gpu, gpu_graphs_record(&gpu->graphs, launch, gpu->step, gpu->stream, &gpu->why));
}

static CASTIRON_CALL int64_t on_to_host(void *runtime, void *to, const void *from, int64_t bytes) {
  gpu_program *gpu = gpu_of(runtime);
  gpu->has_copied = true;
  return result_for_code(gpu, gpu_call_read(gpu, to, from, (uint64_t)bytes, &gpu->why));
}

static CASTIRON_CALL int64_t on_to_device(void *runtime, void *to, const void *from,
                                          int64_t bytes) {
  gpu_program *gpu = gpu_of(runtime);
  gpu->has_copied = true;
  return result_for_code(gpu, write_to_device(gpu, to, from, (uint64_t)bytes, &gpu->why));
}

// A delegate may use CUDA too, and change the current context.
static CASTIRON_CALL int64_t on_run_region(void *runtime, int64_t number,
                                           const castiron_call_operand *operands,
                                           int64_t input_count, int64_t output_count) {
  gpu_program *gpu = gpu_of(runtime);
  gpu_leave(gpu->device);
  int64_t result = regions_run(runtime, number, operands, input_count, output_count);
  castiron_status status = gpu_enter(gpu->device, &gpu->why);
  gpu->has_entered = status == CASTIRON_OK;
  return result ? result : result_for_code(gpu, status);
}

void gpu_call_fill_context(const gpu_program *gpu, castiron_context *context) {
  context->weights = gpu_pointer(gpu->model->weights.start);
  context->state = gpu_pointer(gpu->state.start);
  context->arena = gpu_pointer(gpu->arena.start);
  context->device_flags = gpu_pointer(gpu->flags.start);
  context->run_region = on_run_region;
  context->launch = on_launch;
  context->to_host = on_to_host;
  context->to_device = on_to_device;
}

// ---- The call

castiron_status gpu_call_begin(gpu_program *gpu, const castiron_call *call, gpu_launching launching,
                               castiron_message *message) {
  gpu->launching = launching;
  gpu->failure = CASTIRON_OK;
  gpu->fault = GPU_NO_FAULT;
  TRY(gpu_enter(gpu->device, message));
  gpu->has_entered = true;
  cuda_stream stream = call && call->on_device ? call->stream : gpu->own_stream;
  castiron_status status = gpu_program_use_stream(gpu, stream, message);
  if (status != CASTIRON_OK) {
    gpu_leave(gpu->device);
    return status;
  }
  if (gpu->owes_reset) status = gpu_program_restore_state(gpu, message);
  if (status != CASTIRON_OK) gpu_call_end(gpu, status);
  return status;
}

castiron_status gpu_call_finish(gpu_program *gpu, const gpu_ports *ports,
                                castiron_message *message) {
  bool are_pinned;
  TRY(flush(gpu, message));
  TRY(gpu_ports_fetch(gpu, ports, &are_pinned, message));
  if (are_pinned || gpu->may_have_faulted || gpu->stream == gpu->own_stream) {
    TRY(gpu_call_settle(gpu, message));
    gpu_ports_deliver(gpu, ports);
    return CASTIRON_OK;
  }
  TRY(CUDA(gpu->device, message, cuEventRecord, gpu->finished, gpu->stream));
  gpu->is_busy = true;
  return CASTIRON_OK;
}

void gpu_call_end(gpu_program *gpu, castiron_status status) {
  if (status != CASTIRON_OK) {
    gpu_graphs_discard(&gpu->graphs);
    if (gpu->may_have_faulted || gpu->fault != GPU_NO_FAULT) gpu_program_clear_flags(gpu, NULL);
    gpu->may_have_faulted = false;
    gpu_program_wait(gpu, NULL);
  }
  if (gpu->has_entered) gpu_leave(gpu->device);
}

castiron_status gpu_call_write_state(gpu_program *gpu, uint64_t offset, const void *from,
                                     uint64_t bytes, castiron_message *message) {
  TRY(gpu_call_begin(gpu, NULL, GPU_ONE_BY_ONE, message));
  void *to = gpu_pointer(gpu->state.start + offset);
  castiron_status status = write_to_device(gpu, to, from, bytes, message);
  if (status == CASTIRON_OK) status = gpu_program_wait(gpu, message);
  gpu_call_end(gpu, status);
  return status;
}
