// What a program and its clones share on a GPU: the weights and the compiled kernels.
#pragma once

#include "gpu_device.h"
#include "tables.h"

typedef struct {
  const char *name;  // in the model's code, so its address identifies it
  uint32_t module;
  uint32_t shared_limit;  // the most dynamic shared memory that a launch may ask for
  cuda_function function;
} gpu_kernel;

typedef struct {
  gpu_device device;
  uint64_t memory_bytes;  // all that the device has
  gpu_buffer weights;
  cuda_module *modules;
  uint32_t module_count, counter_count;
  _Atomic uint32_t locked;  // for the kernels, which are found as they are first launched
  gpu_kernel *kernels;
  size_t kernel_count;
} gpu_model;

// What it leaves in `model` must be freed, also when it fails.
castiron_status gpu_model_create(gpu_model **model, const gpu_device *device, const iron_file *file,
                                 const build_record *build, castiron_message *message);
// Accepts NULL.
void gpu_model_free(gpu_model *model);

// The kernel, made ready for a launch with that much shared memory. Any thread may call it.
castiron_status gpu_model_kernel(gpu_model *model, uint32_t module, const char *name,
                                 uint32_t shared_bytes, cuda_function *function,
                                 castiron_message *message);
