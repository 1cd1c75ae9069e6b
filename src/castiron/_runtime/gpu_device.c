#include "gpu_device.h"

#include <inttypes.h>
#include <string.h>

#include "system.h"

enum { OLDEST_MAJOR = 8, SMALLEST_BUFFER = 16 };

static const char AFTER_FORK[] =
    ". CUDA does not survive `fork`: start the process with `spawn`, or fork before using the GPU";

static const char *describe(const gpu_device *device, cuda_result result) {
  const char *text = NULL;
  return device->cuGetErrorString(result, &text) == CUDA_OK && text ? text : "unknown error";
}

castiron_status gpu_check(const gpu_device *device, cuda_result result, const char *function,
                          castiron_message *message) {
  if (result == CUDA_OK) return CASTIRON_OK;
  if (result == CUDA_OUT_OF_MEMORY) {
    return fail(message, CASTIRON_NO_MEMORY,
                "GPU %d (%s) is out of memory, in %s. Free some, or choose another device",
                device->ordinal, device->name, function);
  }
  return fail(message, CASTIRON_GPU_FAILED, "GPU %d (%s) failed in %s: %s (CUDA error %d)%s",
              device->ordinal, device->name, function, describe(device, result), result,
              result == CUDA_NOT_INITIALIZED ? AFTER_FORK : "");
}

// ---- Finding a device

// Returns the first function that the library lacks, or NULL.
static const char *find_functions(gpu_device *device, void *library) {
  static const struct {
    const char *symbol;
    size_t offset;
  } functions[] = {
#define ROW(symbol, parameters) {#symbol, offsetof(gpu_device, symbol)},
      CUDA_FUNCTIONS(ROW)
#undef ROW
  };
  const char *missing = NULL;
  for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
    void *address = system_find_symbol(library, functions[i].symbol);
    memcpy((char *)device + functions[i].offset, &address, sizeof address);
    if (!address && !missing) missing = functions[i].symbol;
  }
  return missing;
}

static castiron_status no_driver(const char *why, castiron_message *message) {
#ifdef CASTIRON_STATIC
  (void)why;
  return fail(message, CASTIRON_NO_GPU,
              "needs NVIDIA's driver, which a static runner cannot load. Build one that can with "
              "`castiron runner --gpu`");
#else
  return fail(message, CASTIRON_NO_GPU,
              "needs NVIDIA's driver, and there is none (%s). Install it, or start the container "
              "with `--gpus all`",
              why);
#endif
}

#ifdef _WIN32
#define DRIVER "nvcuda.dll"
#else
#define DRIVER "libcuda.so.1"
#endif

static castiron_status open_driver(gpu_device *device, const char *path,
                                   castiron_message *message) {
  const char *why = "";
  void *library = system_open_library(path ? path : DRIVER, &why);
  if (!library) return no_driver(why, message);
  const char *missing = find_functions(device, library);
  int version = 0;
  if (!device->cuDriverGetVersion) return no_driver("the library is not a driver", message);
  if (device->cuDriverGetVersion(&version) == CUDA_STUB_LIBRARY) {
    return no_driver("libcuda is the toolkit's stub", message);
  }
  if (version >= CUDA_OLDEST_VERSION && !missing) return CASTIRON_OK;
  return fail(message, CASTIRON_NO_GPU,
              "needs a driver for CUDA 11.4 or later, and this one is for %d.%d%s%s. Update "
              "NVIDIA's driver to release 470 or later",
              version / 1000, version % 1000 / 10, missing ? " and lacks " : "",
              missing ? missing : "");
}

static castiron_status cannot_start(const gpu_device *device, cuda_result result,
                                    castiron_message *message) {
  return fail(message, CASTIRON_NO_GPU,
              "needs NVIDIA's driver, which cannot start: %s (CUDA error %d)%s",
              describe(device, result), result,
              result == CUDA_NOT_INITIALIZED ? AFTER_FORK : ". Check that `nvidia-smi` works");
}

castiron_status gpu_find(gpu_device *device, const castiron_options *options,
                         castiron_message *message) {
  *device = (gpu_device){0};
  TRY(open_driver(device, options->gpu_driver, message));
  int count = 0, major = 0, minor = 0;
  cuda_result result = device->cuInit(0);
  if (!result) result = device->cuDeviceGetCount(&count);
  if (result == CUDA_OUT_OF_MEMORY) {
    return fail(message, CASTIRON_NO_MEMORY, "needs NVIDIA's driver, which has no memory to start");
  }
  if (result && result != CUDA_NO_DEVICE) return cannot_start(device, result, message);
  if (count <= 0) {
    return fail(message, CASTIRON_NO_GPU,
                "needs an NVIDIA GPU, and the driver finds none. Check `nvidia-smi` and "
                "CUDA_VISIBLE_DEVICES");
  }
  if (options->gpu_device >= (uint64_t)count) {
    return fail(message, CASTIRON_NO_GPU,
                "needs GPU %" PRIu64 ", and the driver finds only %d. Choose one from 0 to %d",
                options->gpu_device, count, count - 1);
  }
  device->ordinal = (int)options->gpu_device;
  result = device->cuDeviceGet(&device->handle, device->ordinal);
  if (!result)
    result = device->cuDeviceGetName(device->name, sizeof device->name - 1, device->handle);
  if (!result) result = device->cuDeviceGetAttribute(&major, CUDA_DEVICE_MAJOR, device->handle);
  if (!result) result = device->cuDeviceGetAttribute(&minor, CUDA_DEVICE_MINOR, device->handle);
  if (result) return cannot_start(device, result, message);
  if (major >= OLDEST_MAJOR) return CASTIRON_OK;
  return fail(message, CASTIRON_NO_GPU,
              "needs compute capability %d.0 or more, and GPU %d (%s) has %d.%d. Use an Ampere GPU "
              "or a later one",
              OLDEST_MAJOR, device->ordinal, device->name, major, minor);
}

// ---- Using it

castiron_status gpu_enter(const gpu_device *device, castiron_message *message) {
  return CUDA(device, message, cuCtxPushCurrent_v2, device->context);
}

void gpu_leave(const gpu_device *device) {
  cuda_context ours;
  device->cuCtxPopCurrent_v2(&ours);
}

castiron_status gpu_allocate(const gpu_device *device, gpu_buffer *buffer, uint64_t bytes,
                             const char *purpose, castiron_message *message) {
  if (bytes < SMALLEST_BUFFER) bytes = SMALLEST_BUFFER;
  cuda_address start = 0;
  cuda_result result = device->cuMemAlloc_v2(&start, bytes);
  if (result == CUDA_OK) *buffer = (gpu_buffer){start, bytes};
  if (result != CUDA_OUT_OF_MEMORY) return gpu_check(device, result, "cuMemAlloc", message);
  size_t free_bytes = 0, total_bytes = 0;
  device->cuMemGetInfo_v2(&free_bytes, &total_bytes);
  return fail(message, CASTIRON_NO_MEMORY,
              "GPU %d (%s) is out of memory: %" PRIu64
              " MiB are needed for %s, and %zu of its %zu "
              "MiB are free. Free some, or choose another device",
              device->ordinal, device->name, ((bytes - 1) >> 20) + 1, purpose, free_bytes >> 20,
              total_bytes >> 20);
}

void gpu_release(const gpu_device *device, gpu_buffer *buffer) {
  if (buffer->start) device->cuMemFree_v2(buffer->start);
  *buffer = (gpu_buffer){0};
}
