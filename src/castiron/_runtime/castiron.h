// Runs `.iron` files: PyTorch models compiled to native code.
//
// A file is a program, like a shared library: running one means trusting its author.
//
// Released applications depend on this header. Structs with a `size` field, and those that the
// library hands out by pointer, may grow at the end. Nothing else changes.
#ifndef CASTIRON_H
#define CASTIRON_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(_WIN32) && defined(CASTIRON_EXPORTS)
#define CASTIRON_API __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32)
#define CASTIRON_API __attribute__((visibility("default")))
#else
#define CASTIRON_API
#endif

typedef enum castiron_status {
  CASTIRON_OK = 0,
  CASTIRON_UNREADABLE = 1,   // the file is missing, or the system cannot read it
  CASTIRON_FOREIGN = 2,      // it is not a `.iron` file
  CASTIRON_DAMAGED = 3,      // it is truncated, or fails a check
  CASTIRON_NEWER = 4,        // it, or an option, needs a newer runtime
  CASTIRON_WRONG_CPU = 5,    // it holds no code that this CPU can run
  CASTIRON_NO_MEMORY = 6,    // the system or the GPU refused memory, or to make it executable
  CASTIRON_BAD_INPUT = 7,    // the arguments are not what the function or the method takes
  CASTIRON_FAULT = 8,        // a layer failed during a call
  CASTIRON_NO_DELEGATE = 9,  // it needs a delegate that was not given, or that cannot load its part
  CASTIRON_CANCELLED = 10,   // `castiron_cancel` stopped the call
  CASTIRON_NO_GPU = 11,      // its code is for a GPU, and the driver or the GPU is missing or old
  CASTIRON_GPU_FAILED = 12,  // the GPU's driver reported an error
} castiron_status;

// Every function that can fail takes one of these, or NULL, and fills it when it fails.
typedef struct castiron_message {
  char text[1024];  // UTF-8, terminated
} castiron_message;

// ---- Delegates: the application's code for the regions that were compiled for another backend

typedef struct castiron_region {
  const char *delegate;  // its name
  const void *payload;   // what it compiled; aligned to 64, and lasts until the region is closed
  uint64_t bytes;
  uint64_t threads;  // the program's, which rest while a region runs
} castiron_region;

typedef struct castiron_operand {
  void *data;  // dense, row-major and aligned to its element type
  const int64_t *shape;
  uint32_t rank;
  uint32_t dtype;  // a castiron_dtype
} castiron_operand;

// `open` and `run` return CASTIRON_OK, or else another status with the reason in `message`.
typedef struct castiron_delegate {
  uint64_t size;
  const char *name;  // NULL takes the regions of any delegate
  void *user;
  // Called for each region of each program and clone. It may set `handle`, which starts as NULL.
  castiron_status (*open)(void *user, const castiron_region *region, void **handle,
                          castiron_message *message);
  // Reads the inputs, and fills the outputs that follow them. It runs on the thread that called
  // `castiron_run`, and not if every output is empty.
  castiron_status (*run)(void *handle, const castiron_operand *operands, uint32_t input_count,
                         uint32_t output_count, castiron_message *message);
  void (*close)(void *handle);  // may be NULL
} castiron_delegate;

// ---- Loading

// A loaded file with its own arena, state and threads. It serves one call at a time.
typedef struct castiron_program castiron_program;

// Calls `work(argument, worker)` once for each worker from 0 to `workers` - 1, in any order and on
// any threads, and returns when all have returned. No worker waits for another.
typedef void castiron_parallel_for(void *pool, void (*work)(void *argument, uint32_t worker),
                                   void *argument, uint32_t workers);

// Zero is every field's default: `castiron_options options = {sizeof options};`
typedef struct castiron_options {
  uint64_t size;
  // The caller included. The default is the number of physical cores that the process may use,
  // without the little ones where there are big ones too.
  uint64_t threads;
  // The application's own thread pool. With one, the library starts no threads.
  castiron_parallel_for *parallel_for;
  void *pool;
  // 1 has `castiron_load_file` map the file, so that processes share its pages. The file may then
  // be replaced by renaming, but writing into it can crash the process.
  uint64_t map_file;
  // A list that ends with NULL; the structs are copied. Without one, a clone keeps its original's.
  const castiron_delegate *const *delegates;
  // For a file with code for a GPU: CUDA's number for the device, and the driver's library if it
  // is not libcuda.so.1 or nvcuda.dll. A clone stays on its original's device.
  uint64_t gpu_device;
  const char *gpu_driver;
} castiron_options;

#define CASTIRON_MAX_THREADS 1024

// Reads the file into private memory, so it may then be replaced. `options` may be NULL.
// On Windows, a path is UTF-8; one that is not valid as such is read in the system's code page.
CASTIRON_API castiron_status castiron_load_file(const char *path, const castiron_options *options,
                                                castiron_program **program,
                                                castiron_message *message);

// Borrows `data` if it is aligned to 64 bytes, and copies it otherwise. Borrowed data must stay
// unchanged until the program and its clones are freed.
CASTIRON_API castiron_status castiron_load_memory(const void *data, size_t bytes,
                                                  const castiron_options *options,
                                                  castiron_program **program,
                                                  castiron_message *message);

// The clone shares code and weights, and starts from the initial state. It may be made while
// `program` runs, run beside it, and outlive it.
CASTIRON_API castiron_status castiron_clone(const castiron_program *program,
                                            const castiron_options *options,
                                            castiron_program **clone, castiron_message *message);

// Accepts NULL.
CASTIRON_API void castiron_free(castiron_program *program);

// ---- What a program holds, takes and returns. Each result lasts as long as the program.

typedef struct castiron_info {
  const char *target;    // of the code that was chosen for this machine
  uint64_t arena_bytes;  // the working memory of a call, for all threads
  uint32_t threads;
  uint32_t method_count;
  int64_t gpu_device;      // the GPU that runs that code, or -1 if the CPU does
  const char *gpu_name;    // as "NVIDIA H100"; empty for the CPU
  const char *why_no_gpu;  // empty, unless code for a GPU was passed over
} castiron_info;

CASTIRON_API const castiron_info *castiron_get_info(const castiron_program *program);

// What travels in the file under `name`, at any alignment, or NULL.
CASTIRON_API const void *castiron_get_attachment(const castiron_program *program, const char *name,
                                                 uint64_t *bytes);

typedef enum castiron_dtype {
  CASTIRON_FLOAT32 = 1,
  CASTIRON_FLOAT64 = 2,
  CASTIRON_FLOAT16 = 3,
  CASTIRON_BFLOAT16 = 4,
  CASTIRON_INT64 = 5,
  CASTIRON_INT32 = 6,
  CASTIRON_INT16 = 7,
  CASTIRON_INT8 = 8,
  CASTIRON_UINT8 = 9,
  CASTIRON_BOOL = 10,
} castiron_dtype;

// Static when its bounds are equal.
typedef struct castiron_dim {
  int64_t lower, upper;
  const char *name;  // may be empty
} castiron_dim;

typedef struct castiron_port {
  const char *name;  // a nested one by its path, as "1.boxes"
  const castiron_dim *dims;
  uint32_t rank;
  uint32_t dtype;  // a castiron_dtype
  uint32_t element_bytes;
  uint32_t written;  // 1 for an input that the model changes in place
} castiron_port;

typedef struct castiron_method {
  const char *name;
  uint32_t input_count, output_count, step_count;
} castiron_method;

// What one step computes. A method's first step binds sizes.
typedef struct castiron_layer {
  const char *module;     // as "layer1.0.conv2"; empty for the root module
  const char *source;     // as "resnet.py:154"; may be empty
  const char *operators;  // separated by spaces
  const char *kernel;
  uint64_t flops;  // at the upper bound of each size
} castiron_layer;

// Each returns NULL past the last. A method's ports are its inputs, then its outputs.
CASTIRON_API const castiron_method *castiron_get_method(const castiron_program *program,
                                                        uint32_t method);
CASTIRON_API const castiron_port *castiron_get_port(const castiron_program *program,
                                                    uint32_t method, uint32_t port);
CASTIRON_API const castiron_layer *castiron_get_layer(const castiron_program *program,
                                                      uint32_t method, uint32_t step);

// ---- Running

// Gives up the program's own arena, which takes no physical memory until the first call, for the
// caller's: `arena_bytes` or more, aligned to 64. It holds nothing between calls, so programs that
// take turns may share one. A program on a GPU refuses.
CASTIRON_API castiron_status castiron_set_arena(castiron_program *program, void *arena,
                                                uint64_t bytes, castiron_message *message);

// The caller's buffer for one port. One that the method writes must overlap no other.
typedef struct castiron_tensor {
  void *data;      // dense, row-major and aligned to its element type
  uint64_t bytes;  // at least what the shape needs
  int64_t *shape;  // read for an input, written for an output; may be NULL for a static port
} castiron_tensor;

// Zero is every field's default: `castiron_call call = {sizeof call};`
typedef struct castiron_call {
  uint64_t size;
  uint32_t method;
  uint32_t tensor_count;
  castiron_tensor *tensors;    // one for each port
  uint64_t *step_nanoseconds;  // NULL, or `step_count` slots for the time spent in each step
  // For a program on a GPU: NULL, or a byte for each tensor, which is 1 if its `data` is in that
  // GPU's memory. With it, the work goes on `stream`, a CUstream or cudaStream_t, where NULL is the
  // default stream. If no result is for the host and no kernel checks its data, the call then
  // returns without waiting, and the device tensors must last until the stream has used them.
  const uint8_t *on_device;
  void *stream;
} castiron_call;

// Checks the inputs' shapes, and sets each output's `shape` and `bytes` so that the caller can
// allocate it. A dimension that depends on data gets its upper bound. No `data` is touched.
CASTIRON_API castiron_status castiron_bind(castiron_program *program, const castiron_call *call,
                                           castiron_message *message);

// Runs a method and sets each output's `shape`. It needs no earlier `castiron_bind`, and allocates
// nothing, except that the first call after `fork` starts the threads again. On a GPU, a method's
// first call builds its graphs, and a call with larger host tensors than before allocates.
CASTIRON_API castiron_status castiron_run(castiron_program *program, const castiron_call *call,
                                          castiron_message *message);

// Makes `calls[i]` on `programs[i]`, for `count` clones of `host`, which may be one of them. All
// call one method, and each gets the results of `castiron_run`, bit for bit. They go through the
// layers together on the host's threads, so that weights are read once; the clones need no threads
// of their own. Each uses its own arena, except that a batch of one uses the host's. If one call
// fails, all have failed. Cancel it through `host`. It times no steps. With a GPU or a delegate,
// the calls are only made in turn, each by its own program.
CASTIRON_API castiron_status castiron_run_batch(castiron_program *host,
                                                castiron_program *const *programs,
                                                const castiron_call *const *calls, uint32_t count,
                                                castiron_message *message);

// Has the `castiron_run` that is under way return CASTIRON_CANCELLED, once each thread has finished
// its piece of a layer. With none under way, it does nothing. Any thread may call it, and so may a
// signal handler.
CASTIRON_API void castiron_cancel(castiron_program *program);

// Restores the initial state. A call that is cancelled, or fails in one of its layers, may have
// changed part of it.
CASTIRON_API void castiron_reset(castiron_program *program);

// Starts the model's random draws afresh from `seed`, and leaves the rest of the state alone. The
// initial state has the seed 0. It does nothing to a model that draws nothing.
CASTIRON_API castiron_status castiron_seed(castiron_program *program, uint64_t seed,
                                           castiron_message *message);

// ---- The runner, which is in a library of its own: castiron_runner

// The whole of `castiron-run`; returns its exit status. It loads the file with `options`, which may
// be NULL, and to which its flags are applied.
int castiron_runner_main(int argc, char **argv, const castiron_options *options);

#ifdef __cplusplus
}
#endif

#endif
