// What the Python package needs for GPUs, beyond castiron.h. It may change, as python.c may.
#include "gpu_call.h"
#include "program.h"

// Whether a CUDA build would run.
CASTIRON_API castiron_status castiron_python_find_gpu(const castiron_options *options,
                                                      castiron_message *message) {
  gpu_device device;
  return gpu_find(&device, options, message);
}

// Waits for the program's work, and then copies `bytes`, which may be 0.
CASTIRON_API castiron_status castiron_python_read_gpu(castiron_program *program, void *to,
                                                      const void *from, uint64_t bytes,
                                                      castiron_message *message) {
  TRY(gpu_call_begin(program->gpu, NULL, GPU_ONE_BY_ONE, message));
  castiron_status status = gpu_call_read(program->gpu, to, from, bytes, message);
  gpu_call_end(program->gpu, status);
  return status;
}

// ---- Memory for results. Any library may use it, on any stream, so these wait for them all.

static castiron_status copy(const gpu_device *device, cuda_address to, const void *from,
                            uint64_t bytes, castiron_message *message) {
  TRY(gpu_check(device, device->cuCtxSynchronize(), "cuCtxSynchronize", message));
  TRY(CUDA(device, message, cuMemcpyDtoDAsync_v2, to, (uintptr_t)from, bytes, NULL));
  return CUDA(device, message, cuStreamSynchronize, NULL);
}

// `source` is NULL, or device memory to fill it from.
CASTIRON_API castiron_status castiron_python_gpu_allocate(const castiron_program *program,
                                                          uint64_t bytes, const void *source,
                                                          cuda_address *address,
                                                          castiron_message *message) {
  const gpu_device *device = program->gpu->device;
  gpu_buffer buffer = {0};
  TRY(gpu_enter(device, message));
  castiron_status status = gpu_allocate(device, &buffer, bytes, "a result", message);
  if (status == CASTIRON_OK && source && bytes) {
    status = copy(device, buffer.start, source, bytes, message);
  }
  if (status != CASTIRON_OK) gpu_release(device, &buffer);
  gpu_leave(device);
  *address = buffer.start;
  return status;
}

CASTIRON_API void castiron_python_gpu_free(const castiron_program *program, cuda_address address) {
  const gpu_device *device = program->gpu->device;
  if (gpu_enter(device, NULL) != CASTIRON_OK) return;
  device->cuCtxSynchronize();
  device->cuMemFree_v2(address);
  gpu_leave(device);
}
