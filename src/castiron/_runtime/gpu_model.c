#include "gpu_model.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_SHARED_LIMIT = 48 << 10 };

static castiron_status load_module(gpu_model *model, const char *ptx, castiron_message *message) {
  const gpu_device *device = &model->device;
  char log[512] = "";
  int options[] = {CUDA_JIT_ERROR_LOG, CUDA_JIT_ERROR_LOG_BYTES};
  void *values[] = {log, (void *)(sizeof log - 1)};
  cuda_result result =
      device->cuModuleLoadDataEx(&model->modules[model->module_count], ptx, 2, options, values);
  if (result == CUDA_OK) model->module_count++;
  castiron_status status = gpu_check(device, result, "cuModuleLoadDataEx", message);
  if (result == CUDA_UNSUPPORTED_PTX_VERSION) message_append(message, ". Update NVIDIA's driver");
  if (result && log[0]) message_append(message, ". Its compiler says: %s", log);
  return status;
}

// On a stream of its own, since the default stream would wait for the application's work.
static castiron_status upload_weights(gpu_model *model, const char *weights, uint64_t bytes,
                                      castiron_message *message) {
  const gpu_device *device = &model->device;
  TRY(gpu_allocate(device, &model->weights, bytes, "the weights", message));
  if (bytes == 0) return CASTIRON_OK;
  cuda_stream stream;
  TRY(CUDA(device, message, cuStreamCreate, &stream, CUDA_STREAM_NON_BLOCKING));
  castiron_status status =
      CUDA(device, message, cuMemcpyHtoDAsync_v2, model->weights.start, weights, bytes, stream);
  if (status == CASTIRON_OK) status = CUDA(device, message, cuStreamSynchronize, stream);
  device->cuStreamDestroy_v2(stream);
  return status;
}

static castiron_status fill(gpu_model *model, const iron_file *file, const build_record *build,
                            castiron_message *message) {
  size_t free_bytes, total_bytes;
  TRY(CUDA(&model->device, message, cuMemGetInfo_v2, &free_bytes, &total_bytes));
  model->memory_bytes = total_bytes;
  const section_record *weights = &file->sections[build->weights_section];
  TRY(upload_weights(model, file->data + weights->offset, weights->bytes, message));

  const ptx_record *header = tables_ptx(file, build);
  model->counter_count = header->counter_count;
  model->modules = calloc((size_t)header->module_count + 1, sizeof *model->modules);
  if (!model->modules) return fail(message, CASTIRON_NO_MEMORY, "out of memory");
  const char *ptx = (const char *)(header + 1);
  for (; model->module_count < header->module_count; ptx += strlen(ptx) + 1) {
    TRY(load_module(model, ptx, message));
  }
  return CASTIRON_OK;
}

castiron_status gpu_model_create(gpu_model **result, const gpu_device *device,
                                 const iron_file *file, const build_record *build,
                                 castiron_message *message) {
  gpu_model *model = *result = calloc(1, sizeof *model);
  if (!model) return fail(message, CASTIRON_NO_MEMORY, "out of memory");
  model->device = *device;
  cuda_context context;
  TRY(CUDA(device, message, cuDevicePrimaryCtxRetain, &context, device->handle));
  model->device.context = context;
  TRY(gpu_enter(&model->device, message));
  castiron_status status = fill(model, file, build, message);
  gpu_leave(&model->device);
  return status;
}

void gpu_model_free(gpu_model *model) {
  if (!model) return;
  const gpu_device *device = &model->device;
  if (device->context && gpu_enter(device, NULL) == CASTIRON_OK) {
    for (uint32_t i = 0; i < model->module_count; i++) device->cuModuleUnload(model->modules[i]);
    gpu_release(device, &model->weights);
    gpu_leave(device);
  }
  if (device->context) device->cuDevicePrimaryCtxRelease_v2(device->handle);
  free(model->modules);
  free(model->kernels);
  free(model);
}

static castiron_status add_kernel(gpu_model *model, uint32_t module, const char *name,
                                  castiron_message *message) {
  if (module >= model->module_count) {
    return fail(message, CASTIRON_FAULT, "the compiled code launches %s from no module", name);
  }
  gpu_kernel kernel = {name, module, DEFAULT_SHARED_LIMIT, NULL};
  TRY(CUDA(&model->device, message, cuModuleGetFunction, &kernel.function, model->modules[module],
           name));
  gpu_kernel *more = realloc(model->kernels, (model->kernel_count + 1) * sizeof *more);
  if (!more) return fail(message, CASTIRON_NO_MEMORY, "out of memory");
  model->kernels = more;
  more[model->kernel_count++] = kernel;
  return CASTIRON_OK;
}

// The limit belongs to the function, which clones and steps share, so it is only ever raised.
static castiron_status raise_shared_limit(gpu_model *model, cuda_function function, uint32_t bytes,
                                          castiron_message *message) {
  gpu_kernel *end = model->kernels + model->kernel_count;
  for (gpu_kernel *each = model->kernels; each < end; each++) {
    if (each->function == function && each->shared_limit > bytes) bytes = each->shared_limit;
  }
  castiron_status status = CUDA(&model->device, message, cuFuncSetAttribute, function,
                                CUDA_FUNCTION_MAX_DYNAMIC_SHARED_BYTES, (int)bytes);
  if (status != CASTIRON_OK) {
    message_append(message, ". A kernel needs %" PRIu32 " bytes of shared memory", bytes);
    return status;
  }
  for (gpu_kernel *each = model->kernels; each < end; each++) {
    if (each->function == function) each->shared_limit = bytes;
  }
  return CASTIRON_OK;
}

static castiron_status find_kernel(gpu_model *model, uint32_t module, const char *name,
                                   uint32_t shared_bytes, cuda_function *function,
                                   castiron_message *message) {
  size_t at = 0;
  for (; at < model->kernel_count; at++) {
    if (model->kernels[at].name == name && model->kernels[at].module == module) break;
  }
  if (at == model->kernel_count) TRY(add_kernel(model, module, name, message));
  *function = model->kernels[at].function;
  if (shared_bytes <= model->kernels[at].shared_limit) return CASTIRON_OK;
  return raise_shared_limit(model, *function, shared_bytes, message);
}

castiron_status gpu_model_kernel(gpu_model *model, uint32_t module, const char *name,
                                 uint32_t shared_bytes, cuda_function *function,
                                 castiron_message *message) {
  while (atomic_exchange(&model->locked, 1)) system_sleep(&model->locked, 1);
  castiron_status status = find_kernel(model, module, name, shared_bytes, function, message);
  atomic_store(&model->locked, 0);
  system_wake_all(&model->locked);
  return status;
}
