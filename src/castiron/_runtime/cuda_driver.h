// The part of NVIDIA's driver interface that the runtime uses, so that building needs no toolkit.
// Each function is named as libcuda exports it, and has been there since CUDA 11.4.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef int cuda_result;
typedef int cuda_device;
typedef unsigned long long cuda_address;
typedef struct cuda_context_ *cuda_context;
typedef struct cuda_module_ *cuda_module;
typedef struct cuda_function_ *cuda_function;
typedef struct cuda_stream_ *cuda_stream;  // NULL and 1 are the default stream, 2 the thread's own
typedef struct cuda_event_ *cuda_event;
typedef struct cuda_graph_ *cuda_graph;
typedef struct cuda_node_ *cuda_node;
typedef struct cuda_executable_ *cuda_executable;  // an instantiated graph

// The first version of CUDA_KERNEL_NODE_PARAMS, which the symbols without `_v2` take.
typedef struct {
  cuda_function function;
  unsigned grid[3], block[3];
  unsigned shared_bytes;
  void **arguments;  // the address of each; the driver copies the values at once
  void **extra;
} cuda_kernel_node;

enum {
  CUDA_OLDEST_VERSION = 11040,

  CUDA_OK = 0,
  CUDA_INVALID_VALUE = 1,
  CUDA_OUT_OF_MEMORY = 2,
  CUDA_NOT_INITIALIZED = 3,
  CUDA_STUB_LIBRARY = 34,
  CUDA_NO_DEVICE = 100,
  CUDA_UNSUPPORTED_PTX_VERSION = 222,

  CUDA_DEVICE_MAJOR = 75,  // of the compute capability
  CUDA_DEVICE_MINOR = 76,
  CUDA_FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8,
  CUDA_POINTER_DEVICE_ORDINAL = 9,  // an int; asking it of unknown memory is an error
  CUDA_JIT_ERROR_LOG = 5,           // its value is a buffer
  CUDA_JIT_ERROR_LOG_BYTES = 6,     // its value is the buffer's size, in place of a pointer
  CUDA_STREAM_NON_BLOCKING = 1,
  CUDA_EVENT_NO_TIMING = 2,
};

// X(symbol, parameters). Each returns a cuda_result.
// clang-format off
#define CUDA_FUNCTIONS(X)                                                                          \
  X(cuInit, (unsigned flags))                                                                      \
  X(cuDriverGetVersion, (int *version))                                                            \
  X(cuGetErrorString, (cuda_result result, const char **text))                                     \
  X(cuDeviceGetCount, (int *count))                                                                \
  X(cuDeviceGet, (cuda_device *device, int ordinal))                                               \
  X(cuDeviceGetName, (char *name, int bytes, cuda_device device))                                  \
  X(cuDeviceGetAttribute, (int *value, int attribute, cuda_device device))                         \
  X(cuDevicePrimaryCtxRetain, (cuda_context *context, cuda_device device))                         \
  X(cuDevicePrimaryCtxRelease_v2, (cuda_device device))                                            \
  X(cuCtxPushCurrent_v2, (cuda_context context))                                                   \
  X(cuCtxPopCurrent_v2, (cuda_context *context))                                                   \
  X(cuCtxSynchronize, (void))                                                                      \
  X(cuModuleLoadDataEx, (cuda_module *module, const void *ptx, unsigned option_count,              \
                         int *options, void **values))                                             \
  X(cuModuleUnload, (cuda_module module))                                                          \
  X(cuModuleGetFunction, (cuda_function *function, cuda_module module, const char *name))          \
  X(cuFuncSetAttribute, (cuda_function function, int attribute, int value))                        \
  X(cuMemGetInfo_v2, (size_t *free_bytes, size_t *total_bytes))                                    \
  X(cuMemAlloc_v2, (cuda_address *address, size_t bytes))                                          \
  X(cuMemFree_v2, (cuda_address address))                                                          \
  X(cuMemAllocHost_v2, (void **pinned, size_t bytes))                                              \
  X(cuMemFreeHost, (void *pinned))                                                                 \
  X(cuPointerGetAttribute, (void *value, int attribute, cuda_address address))                     \
  X(cuMemcpyHtoDAsync_v2, (cuda_address to, const void *from, size_t bytes, cuda_stream stream))   \
  X(cuMemcpyDtoHAsync_v2, (void *to, cuda_address from, size_t bytes, cuda_stream stream))         \
  X(cuMemcpyDtoDAsync_v2, (cuda_address to, cuda_address from, size_t bytes, cuda_stream stream))  \
  X(cuMemsetD8Async, (cuda_address to, unsigned char value, size_t bytes, cuda_stream stream))     \
  X(cuStreamCreate, (cuda_stream *stream, unsigned flags))                                         \
  X(cuStreamDestroy_v2, (cuda_stream stream))                                                      \
  X(cuStreamSynchronize, (cuda_stream stream))                                                     \
  X(cuStreamWaitEvent, (cuda_stream stream, cuda_event event, unsigned flags))                     \
  X(cuEventCreate, (cuda_event *event, unsigned flags))                                            \
  X(cuEventDestroy_v2, (cuda_event event))                                                         \
  X(cuEventRecord, (cuda_event event, cuda_stream stream))                                         \
  X(cuEventSynchronize, (cuda_event event))                                                        \
  X(cuEventElapsedTime, (float *milliseconds, cuda_event start, cuda_event end))                   \
  X(cuLaunchKernel, (cuda_function function, unsigned grid_x, unsigned grid_y, unsigned grid_z,    \
                     unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,  \
                     cuda_stream stream, void **arguments, void **extra))                          \
  X(cuGraphCreate, (cuda_graph *graph, unsigned flags))                                            \
  X(cuGraphDestroy, (cuda_graph graph))                                                            \
  X(cuGraphAddKernelNode, (cuda_node *node, cuda_graph graph, const cuda_node *after,              \
                           size_t after_count, const cuda_kernel_node *kernel))                    \
  X(cuGraphInstantiateWithFlags, (cuda_executable *executable, cuda_graph graph,                   \
                                  unsigned long long flags))                                       \
  X(cuGraphExecKernelNodeSetParams, (cuda_executable executable, cuda_node node,                   \
                                     const cuda_kernel_node *kernel))                              \
  X(cuGraphLaunch, (cuda_executable executable, cuda_stream stream))                               \
  X(cuGraphExecDestroy, (cuda_executable executable))
// clang-format on
