// Compiles only if cuda_driver.h agrees with NVIDIA's header.
#define __CUDA_API_VERSION_INTERNAL  // declares each function by the name that libcuda exports
#include <cuda.h>

#include "cuda_driver.h"

template <class Ours, class Theirs>
constexpr bool same = __is_same(Ours, Theirs);
template <class Theirs>
constexpr bool same<int, Theirs> =
    __is_same(int, Theirs) || (__is_enum(Theirs) && sizeof(Theirs) == sizeof(int));
template <class Ours, class Theirs>
constexpr bool same<Ours *, Theirs *> = same<Ours, Theirs>;

#define SAME(ours, theirs) \
  template <>              \
  constexpr bool same<ours, theirs> = true
SAME(cuda_context, CUcontext);
SAME(cuda_module, CUmodule);
SAME(cuda_function, CUfunction);
SAME(cuda_stream, CUstream);
SAME(cuda_event, CUevent);
SAME(cuda_graph, CUgraph);
SAME(cuda_node, CUgraphNode);
SAME(const cuda_node, const CUgraphNode);
SAME(cuda_executable, CUgraphExec);
SAME(const cuda_kernel_node, const CUDA_KERNEL_NODE_PARAMS_v1);

template <class... Ours, class... Theirs>
constexpr bool same_function(cuda_result (*)(Ours...), CUresult (*)(Theirs...)) {
  return same<cuda_result, CUresult> && (same<Ours, Theirs> && ...);
}

#define CHECK(symbol, parameters) \
  static_assert(same_function((cuda_result(*) parameters) nullptr, symbol), #symbol);
CUDA_FUNCTIONS(CHECK)
static_assert(!same_function((cuda_result (*)(cuda_stream)) nullptr, cuEventSynchronize));

#define FIELD(ours, theirs) \
  static_assert(offsetof(cuda_kernel_node, ours) == offsetof(CUDA_KERNEL_NODE_PARAMS_v1, theirs))
FIELD(function, func);
FIELD(grid, gridDimX);
FIELD(block, blockDimX);
FIELD(shared_bytes, sharedMemBytes);
FIELD(arguments, kernelParams);
FIELD(extra, extra);
static_assert(sizeof(cuda_kernel_node) == sizeof(CUDA_KERNEL_NODE_PARAMS_v1));

#define EQUAL(ours, theirs) static_assert((int)ours == (int)theirs)
EQUAL(CUDA_OK, CUDA_SUCCESS);
EQUAL(CUDA_INVALID_VALUE, CUDA_ERROR_INVALID_VALUE);
EQUAL(CUDA_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
EQUAL(CUDA_NOT_INITIALIZED, CUDA_ERROR_NOT_INITIALIZED);
EQUAL(CUDA_STUB_LIBRARY, CUDA_ERROR_STUB_LIBRARY);
EQUAL(CUDA_NO_DEVICE, CUDA_ERROR_NO_DEVICE);
EQUAL(CUDA_UNSUPPORTED_PTX_VERSION, CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
EQUAL(CUDA_DEVICE_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
EQUAL(CUDA_DEVICE_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
EQUAL(CUDA_FUNCTION_MAX_DYNAMIC_SHARED_BYTES, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
EQUAL(CUDA_POINTER_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
EQUAL(CUDA_JIT_ERROR_LOG, CU_JIT_ERROR_LOG_BUFFER);
EQUAL(CUDA_JIT_ERROR_LOG_BYTES, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES);
EQUAL(CUDA_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
EQUAL(CUDA_EVENT_NO_TIMING, CU_EVENT_DISABLE_TIMING);
