// What the Python package needs beyond castiron.h. It ships with that package, so may change.
#include <string.h>

#include "cpu.h"
#include "gpu_call.h"
#include "message.h"
#include "packer.h"
#include "program.h"

typedef struct {
  const char *file_data;
  uint64_t file_bytes, build, threads, state_bytes, has_released;
  cuda_stream gpu_stream;
} program_facts;

CASTIRON_API void castiron_python_facts(const castiron_program *program, program_facts *facts) {
  const shared_model *model = program->model;
  *facts = (program_facts){model->file.data,
                           model->file.bytes,
                           (uint64_t)(model->build - model->tables.builds),
                           program->info.threads,
                           model->tables.state->state_bytes,
                           model->has_released,
                           program->gpu ? program->gpu->own_stream : NULL};
}

CASTIRON_API bool castiron_python_cpu_has(const char *feature) { return cpu_has(feature); }

// As `castiron_load_memory`, but `data` may lose the weights that are packed anew.
CASTIRON_API castiron_status castiron_python_load_expendable(void *data, size_t bytes,
                                                             const castiron_options *options,
                                                             castiron_program **program,
                                                             castiron_message *message) {
  return load_borrowed(data, bytes, true, options, program, message);
}

// Checks a file and maps none of its code. `build` is the one that would run, or -1 with the
// reason in `message`.
CASTIRON_API castiron_status castiron_python_check(const void *data, size_t bytes,
                                                   const castiron_options *options, int64_t *build,
                                                   castiron_message *message) {
  iron_file file;
  file_tables tables;
  castiron_status status = file_borrow(&file, data, bytes, message);
  if (status == CASTIRON_OK) status = tables_find(&tables, &file, message);
  if (status == CASTIRON_OK) {
    const build_record *chosen;
    gpu_device device;
    bool runs = model_choose_build(&tables, options, &chosen, &device, message) == CASTIRON_OK;
    *build = runs ? chosen - tables.builds : -1;
  }
  system_release(file.owned);
  return status;
}

// ---- Calls. An exception that Python raises during one stays set, and ctypes raises it after.

// Given at run time, so that the library needs no Python.
typedef struct {
  void *(*PyEval_SaveThread)(void);
  void (*PyEval_RestoreThread)(void *thread);
  int (*PyGILState_Ensure)(void);
  void (*PyGILState_Release)(int state);
  int (*PyErr_CheckSignals)(void);
  void *(*PyObject_CallFunction)(void *callable, const char *format, ...);
  void (*Py_DecRef)(void *object);
} python_functions;

static python_functions python;

CASTIRON_API void castiron_python_start(const python_functions *functions) {
  python = *functions;
#ifdef _WIN32
  packer_releases = false;  // `save` would need the file kept open, and then none could replace it
#endif
}

static bool a_signal_handler_raises(void) {
  int state = python.PyGILState_Ensure();
  bool raised = python.PyErr_CheckSignals() != 0;
  python.PyGILState_Release(state);
  return raised;
}

typedef struct {
  bool handles_signals;  // only Python's main thread does
  bool running;
} call_flags;

static void *leave_python(castiron_program *program, call_flags *flags) {
  flags->running = true;
  pool_set_poll(program->pool, flags->handles_signals ? a_signal_handler_raises : NULL);
  return python.PyEval_SaveThread();
}

static void return_to_python(castiron_program *program, call_flags *flags, void *thread) {
  python.PyEval_RestoreThread(thread);
  pool_set_poll(program->pool, NULL);
  flags->running = false;
}

// `castiron_run`, for a caller that holds the GIL.
CASTIRON_API castiron_status castiron_python_run(castiron_program *program,
                                                 const castiron_call *call,
                                                 castiron_message *message, call_flags *flags) {
  void *thread = leave_python(program, flags);
  castiron_status status = castiron_run(program, call, message);
  return_to_python(program, flags, thread);
  return status;
}

CASTIRON_API castiron_status castiron_python_run_batch(castiron_program *host,
                                                       castiron_program *const *programs,
                                                       const castiron_call *const *calls, int count,
                                                       castiron_message *message,
                                                       call_flags *flags) {
  void *thread = leave_python(host, flags);
  castiron_status status = castiron_run_batch(host, programs, calls, (uint32_t)count, message);
  return_to_python(host, flags, thread);
  return status;
}

// A delegate's `run`, whose handle is a Python function that fills `message` if it fails. A ctypes
// callback would swallow a KeyboardInterrupt that strikes as it starts, and return any status.
CASTIRON_API castiron_status castiron_python_run_region(void *function,
                                                        const castiron_operand *operands,
                                                        uint32_t input_count, uint32_t output_count,
                                                        castiron_message *message) {
  int state = python.PyGILState_Ensure();
  void *result = python.PyObject_CallFunction(function, "KIIK",
                                              (unsigned long long)(uintptr_t)operands, input_count,
                                              output_count, (unsigned long long)(uintptr_t)message);
  python.Py_DecRef(result);
  python.PyGILState_Release(state);
  return result && !message->text[0] ? CASTIRON_OK : CASTIRON_FAULT;
}

// ---- Looking inside

// Every float type reads these bytes as NaN.
enum { POISON = 0xFF };

static void poison_gpu_buffer(gpu_program *gpu, gpu_buffer buffer) {
  if (buffer.bytes) gpu->device->cuMemsetD8Async(buffer.start, POISON, buffer.bytes, gpu->stream);
}

// An arena for high bounds may not fit in the host's memory whole.
CASTIRON_API void castiron_python_poison(castiron_program *program) {
  gpu_program *gpu = program->gpu;
  uint64_t bytes = gpu ? program->workspace.bytes : program->info.arena_bytes, most = 256 << 20;
  if (bytes)
    memset(gpu ? program->context.scratch : program->context.arena, POISON,
           bytes < most ? bytes : most);
  if (!gpu || gpu_call_begin(gpu, NULL, GPU_ONE_BY_ONE, NULL) != CASTIRON_OK) return;
  poison_gpu_buffer(
      gpu, (gpu_buffer){gpu->arena.start, gpu->arena.bytes < most ? gpu->arena.bytes : most});
  for (uint64_t i = 0; i < gpu->port_count; i++) poison_gpu_buffer(gpu, gpu->staged[i]);
  gpu_call_end(gpu, gpu_call_settle(gpu, NULL));
}

// For a caller that holds the GIL, as `castiron_python_run` is.
CASTIRON_API castiron_status castiron_python_step(castiron_program *program,
                                                  const castiron_call *call, int step,
                                                  castiron_message *message) {
  void *thread = python.PyEval_SaveThread();
  castiron_status status = run_one_step(program, call, step, message);
  python.PyEval_RestoreThread(thread);
  return status;
}

CASTIRON_API const castiron_context *castiron_python_context(const castiron_program *program) {
  return &program->context;
}
