// NVIDIA's driver, one of its devices, and what their failures mean.
#pragma once

#include <stdbool.h>

#include "cuda_driver.h"
#include "message.h"

typedef struct {
#define DECLARE(symbol, parameters) cuda_result(*symbol) parameters;
  CUDA_FUNCTIONS(DECLARE)
#undef DECLARE
  int ordinal;
  cuda_device handle;
  char name[128];
  cuda_context context;  // the primary one, which torch and others share; NULL until it is retained
} gpu_device;

// Finds the device that `options` names, without creating a context. If it cannot run a CUDA
// build, the message says what is needed, as "needs ...", and how to get it.
castiron_status gpu_find(gpu_device *device, const castiron_options *options,
                         castiron_message *message);

castiron_status gpu_check(const gpu_device *device, cuda_result result, const char *function,
                          castiron_message *message);

// Calls a function of the driver's, and gives a castiron_status.
#define CUDA(device, message, function, ...) \
  gpu_check(device, (device)->function(__VA_ARGS__), #function, message)

// These enclose every use of the device, so that the caller's current context is left as it was.
castiron_status gpu_enter(const gpu_device *device, castiron_message *message);
void gpu_leave(const gpu_device *device);

// Device memory. One that is all zero holds nothing, and may be released.
typedef struct {
  cuda_address start;
  uint64_t bytes;
} gpu_buffer;

// Even an empty buffer gets an address.
castiron_status gpu_allocate(const gpu_device *device, gpu_buffer *buffer, uint64_t bytes,
                             const char *purpose, castiron_message *message);
void gpu_release(const gpu_device *device, gpu_buffer *buffer);

static inline void *gpu_pointer(cuda_address address) { return (void *)(uintptr_t)address; }
