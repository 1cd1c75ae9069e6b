#include "gpu_program.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { UPLOAD_PIECE = 1 << 20 };  // the device reads one while the next is being pinned

// ---- Order

castiron_status gpu_program_use_stream(gpu_program *gpu, cuda_stream stream,
                                       castiron_message *message) {
  // Even on the same handle, which may name another thread's stream, or a new one.
  if (gpu->is_busy) TRY(CUDA(gpu->device, message, cuStreamWaitEvent, stream, gpu->finished, 0));
  gpu->stream = stream;
  return CASTIRON_OK;
}

castiron_status gpu_program_wait(gpu_program *gpu, castiron_message *message) {
  TRY(CUDA(gpu->device, message, cuStreamSynchronize, gpu->stream));
  gpu->is_busy = gpu->pinned_is_in_use = false;
  return CASTIRON_OK;
}

// ---- Memory

static castiron_status fill(gpu_program *gpu, cuda_address start, unsigned char value,
                            uint64_t bytes, castiron_message *message) {
  if (bytes == 0) return CASTIRON_OK;
  return CUDA(gpu->device, message, cuMemsetD8Async, start, value, bytes, gpu->stream);
}

castiron_status gpu_program_clear_flags(gpu_program *gpu, castiron_message *message) {
  enum { COUNTERS = offsetof(castiron_device_flags, counters) };
  TRY(fill(gpu, gpu->flags.start, 0xFF, COUNTERS, message));
  return fill(gpu, gpu->flags.start + COUNTERS, 0, gpu->flags.bytes - COUNTERS, message);
}

castiron_status gpu_program_restore_state(gpu_program *gpu, castiron_message *message) {
  const state_record *state = gpu->tables->state;
  uint64_t stored = gpu->tables->stored_state_bytes;
  if (stored) {
    TRY(CUDA(gpu->device, message, cuMemcpyHtoDAsync_v2, gpu->state.start, state + 1, stored,
             gpu->stream));
  }
  TRY(fill(gpu, gpu->state.start + stored, 0, state->state_bytes - stored, message));
  gpu->owes_reset = false;
  return CASTIRON_OK;
}

static castiron_status pin(const gpu_device *device, void **memory, uint64_t bytes,
                           castiron_message *message) {
  cuda_result result = device->cuMemAllocHost_v2(memory, bytes);
  if (result != CUDA_OUT_OF_MEMORY) return gpu_check(device, result, "cuMemAllocHost", message);
  return fail(message, CASTIRON_NO_MEMORY,
              "out of memory: the system cannot pin %" PRIu64 " bytes for copies to the GPU",
              bytes);
}

castiron_status gpu_program_reserve_pinned(gpu_program *gpu, uint64_t bytes,
                                           castiron_message *message) {
  if (bytes <= gpu->pinned_bytes) return CASTIRON_OK;
  if (gpu->pinned_is_in_use) TRY(gpu_program_wait(gpu, message));
  uint64_t roomy = gpu->pinned_bytes + gpu->pinned_bytes / 2;
  if (roomy > bytes) bytes = roomy;
  if (gpu->pinned) gpu->device->cuMemFreeHost(gpu->pinned);
  gpu->pinned = NULL;
  gpu->pinned_bytes = 0;
  void *memory;
  TRY(pin(gpu->device, &memory, bytes, message));
  gpu->pinned = memory;
  gpu->pinned_bytes = bytes;
  return CASTIRON_OK;
}

castiron_status gpu_program_upload(gpu_program *gpu, cuda_address to, const void *from,
                                   uint64_t bytes, uint64_t offset, castiron_message *message) {
  for (uint64_t done = 0; done < bytes; done += UPLOAD_PIECE) {
    uint64_t piece = bytes - done < UPLOAD_PIECE ? bytes - done : UPLOAD_PIECE;
    char *pinned = memcpy(gpu->pinned + offset + done, (const char *)from + done, piece);
    gpu->pinned_is_in_use = true;
    TRY(CUDA(gpu->device, message, cuMemcpyHtoDAsync_v2, to + done, pinned, piece, gpu->stream));
  }
  return CASTIRON_OK;
}

// ---- Lifetime

static castiron_status equip(gpu_program *gpu, castiron_message *message) {
  const gpu_device *device = gpu->device;
  TRY(CUDA(device, message, cuStreamCreate, &gpu->own_stream, CUDA_STREAM_NON_BLOCKING));
  gpu->stream = gpu->own_stream;
  TRY(CUDA(device, message, cuEventCreate, &gpu->finished, CUDA_EVENT_NO_TIMING));
  TRY(CUDA(device, message, cuEventCreate, &gpu->before, 0));
  TRY(CUDA(device, message, cuEventCreate, &gpu->after, 0));
  void *word;
  TRY(pin(device, &word, sizeof *gpu->fault_copy, message));
  gpu->fault_copy = word;
  uint64_t flags = sizeof(castiron_device_flags) + gpu->model->counter_count * sizeof(uint32_t);
  TRY(gpu_allocate(device, &gpu->flags, flags, "the kernels' counters", message));
  TRY(gpu_allocate(device, &gpu->state, gpu->tables->state->state_bytes, "the state", message));
  TRY(gpu_program_clear_flags(gpu, message));
  TRY(gpu_program_restore_state(gpu, message));
  return gpu_program_wait(gpu, message);
}

castiron_status gpu_program_create(gpu_program **result, gpu_model *model,
                                   const file_tables *tables, uint64_t port_count,
                                   castiron_message *message) {
  gpu_program *gpu = *result = calloc(1, sizeof *gpu);
  if (!gpu) return fail(message, CASTIRON_NO_MEMORY, "out of memory");
  *gpu = (gpu_program){.model = model, .device = &model->device, .tables = tables};
  gpu->staged = calloc(port_count, sizeof *gpu->staged);
  if (!gpu->staged || !gpu_graphs_open(&gpu->graphs, model, tables->layer_count)) {
    return fail(message, CASTIRON_NO_MEMORY, "out of memory");
  }
  gpu->port_count = port_count;
  TRY(gpu_enter(gpu->device, message));
  castiron_status status = equip(gpu, message);
  gpu_leave(gpu->device);
  return status;
}

castiron_status gpu_program_make_arena(gpu_program *gpu, uint64_t bytes,
                                       castiron_message *message) {
  TRY(gpu_enter(gpu->device, message));
  castiron_status status = gpu_allocate(gpu->device, &gpu->arena, bytes, "the arena", message);
  gpu_leave(gpu->device);
  return status;
}

void gpu_program_reset(gpu_program *gpu) {
  if (gpu->tables->state->state_bytes == 0) return;
  gpu->owes_reset = true;
  if (gpu_enter(gpu->device, NULL) != CASTIRON_OK) return;
  if (gpu_program_use_stream(gpu, gpu->own_stream, NULL) == CASTIRON_OK) {
    gpu_program_restore_state(gpu, NULL);
    if (gpu_program_wait(gpu, NULL) != CASTIRON_OK) gpu->owes_reset = true;
  }
  gpu_leave(gpu->device);
}

static void release_all(gpu_program *gpu) {
  const gpu_device *device = gpu->device;
  for (uint64_t i = 0; i < gpu->port_count; i++) gpu_release(device, &gpu->staged[i]);
  gpu_release(device, &gpu->arena);
  gpu_release(device, &gpu->state);
  gpu_release(device, &gpu->flags);
  if (gpu->pinned) device->cuMemFreeHost(gpu->pinned);
  if (gpu->fault_copy) device->cuMemFreeHost(gpu->fault_copy);
  if (gpu->finished) device->cuEventDestroy_v2(gpu->finished);
  if (gpu->before) device->cuEventDestroy_v2(gpu->before);
  if (gpu->after) device->cuEventDestroy_v2(gpu->after);
  if (gpu->own_stream) device->cuStreamDestroy_v2(gpu->own_stream);
}

void gpu_program_free(gpu_program *gpu) {
  if (!gpu) return;
  // Where the context is lost, as after a fork, each of the driver's functions fails harmlessly.
  bool has_entered = gpu_enter(gpu->device, NULL) == CASTIRON_OK;
  if (gpu->is_busy) gpu->device->cuEventSynchronize(gpu->finished);
  if (gpu->own_stream) gpu->device->cuStreamSynchronize(gpu->own_stream);
  gpu_graphs_close(&gpu->graphs);
  release_all(gpu);
  if (has_entered) gpu_leave(gpu->device);
  free(gpu->staged);
  free(gpu);
}
