// Modules and their kernels. A PTX text's twin is the library beside this one that is named after
// the text's hash.
#include <dlfcn.h>
#include <linux/limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "hash.h"

enum { DEFAULT_SHARED_BYTES = 48 << 10, MOST_ARGUMENTS = 4096 / 8, OLDEST_CAPABILITY = 80 };

#define SYMBOL_PREFIX "emulated_"

typedef struct function {
  struct function *next;
  cuda_function handle;
  const emulated_kernel *kernel;
  uint32_t most_shared_bytes;
  char symbol[];
} function;

typedef struct {
  void *twin;
  function *functions;
} module;

static void *open_twin(const char *ptx) {
  Dl_info self;
  if (!dladdr((void *)open_twin, &self) || !strrchr(self.dli_fname, '/')) return NULL;
  int folder = (int)(strrchr(self.dli_fname, '/') - self.dli_fname);
  unsigned long long hash = hash_finish(hash_start(), ptx, strlen(ptx));
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%.*s/%016llx.so", folder, self.dli_fname, hash);
  return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

static cuda_result refuse(const char *reason, unsigned count, const int *options, void **values) {
  char *log = NULL;
  size_t bytes = 0;
  for (unsigned i = 0; i < count; i++) {
    if (options[i] == CUDA_JIT_ERROR_LOG) log = values[i];
    if (options[i] == CUDA_JIT_ERROR_LOG_BYTES) bytes = (unsigned)(uintptr_t)values[i];
  }
  if (log) snprintf(log, bytes, "%s", reason);
  return INVALID_PTX;
}

static cuda_result load_module(cuda_module *handle, const char *ptx, unsigned count,
                               const int *options, void **values) {
  if (!handle || !ptx || (count && (!options || !values))) return INVALID_VALUE;
  if (emulator_settings.capability < OLDEST_CAPABILITY) {
    return refuse("the module's .target is newer than the device", count, options, values);
  }
  module made = {.twin = open_twin(ptx)};
  if (!made.twin) return refuse("the emulator has no twin of this PTX", count, options, values);
  *handle = new_handle(MODULE, duplicate(&made, sizeof made));
  return CUDA_OK;
}

cuda_result cuModuleLoadDataEx(cuda_module *module, const void *ptx, unsigned option_count,
                               int *options, void **values) {
  return leave(enter(NEEDS_SOUND_CONTEXT)
                   ?: load_module(module, ptx, option_count, options, values));
}

static cuda_result unload(cuda_module handle) {
  module *module = object_of(handle, MODULE);
  if (!module) return INVALID_HANDLE;
  finish_all_work();
  for (function *each = module->functions, *next; each; each = next) {
    next = each->next;
    close_handle(each->handle);
    free(each);
  }
  dlclose(module->twin);
  close_handle(handle);
  free(module);
  return CUDA_OK;
}

cuda_result cuModuleUnload(cuda_module module) {
  return leave(enter(NEEDS_CONTEXT) ?: unload(module));
}

static const char *name_of(const function *function) {
  return function->symbol + strlen(SYMBOL_PREFIX);
}

static cuda_result find(cuda_function *handle, module *module, const char *name) {
  if (!module) return INVALID_HANDLE;
  if (!handle || !name) return INVALID_VALUE;
  function *found = module->functions;
  while (found && strcmp(name_of(found), name)) found = found->next;
  if (!found) {
    found = zeroed(sizeof *found + sizeof SYMBOL_PREFIX + strlen(name));
    strcat(strcpy(found->symbol, SYMBOL_PREFIX), name);
    found->kernel = dlsym(module->twin, found->symbol);
    if (!found->kernel) return free(found), NOT_FOUND;
    found->handle = new_handle(FUNCTION, found);
    found->most_shared_bytes = DEFAULT_SHARED_BYTES;
    found->next = module->functions;
    module->functions = found;
  }
  *handle = found->handle;
  return CUDA_OK;
}

cuda_result cuModuleGetFunction(cuda_function *function, cuda_module module, const char *name) {
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: find(function, object_of(module, MODULE), name));
}

static cuda_result set_attribute(function *function, int attribute, int value) {
  if (!function) return INVALID_HANDLE;
  if (attribute != CUDA_FUNCTION_MAX_DYNAMIC_SHARED_BYTES) return NOT_SUPPORTED;
  if (!within(value, MOST_SHARED_BYTES + 1)) return INVALID_VALUE;
  function->most_shared_bytes = (uint32_t)value;
  return CUDA_OK;
}

cuda_result cuFuncSetAttribute(cuda_function function, int attribute, int value) {
  return leave(enter(NEEDS_SOUND_CONTEXT)
                   ?: set_attribute(object_of(function, FUNCTION), attribute, value));
}

static size_t launch_bytes(const emulated_kernel *kernel) {
  return sizeof(launch) + kernel->argument_count * sizeof(int64_t);
}

launch *duplicate_launch(const launch *launch) {
  return duplicate(launch, launch_bytes(launch->kernel));
}

cuda_result prepare_launch(launch **made, const cuda_kernel_node *node) {
  if (!node) return INVALID_VALUE;
  const function *function = object_of(node->function, FUNCTION);
  if (!function) return INVALID_HANDLE;
  uint32_t count = function->kernel->argument_count;
  for (int axis = 0; axis < 3; axis++) {
    if (!node->grid[axis] || !node->block[axis]) return INVALID_VALUE;
    if (axis && (node->grid[axis] > 1 || node->block[axis] > 1)) return NOT_SUPPORTED;
  }
  if (node->grid[0] > INT32_MAX || node->shared_bytes > function->most_shared_bytes ||
      count > MOST_ARGUMENTS || (count && !node->arguments)) {
    return INVALID_VALUE;
  }
  if (node->block[0] > MOST_THREADS || node->block[0] % EMULATED_LANES || node->extra) {
    return NOT_SUPPORTED;
  }
  *made = zeroed(launch_bytes(function->kernel));
  **made = (launch){node->function, function->kernel, name_of(function),
                    node->grid[0],  node->block[0],   node->shared_bytes};
  for (uint32_t i = 0; i < count; i++) memcpy(&(*made)->arguments[i], node->arguments[i], 8);
  return CUDA_OK;
}

static void run(void *launch, bool is_cancelled) {
  if (!is_cancelled) run_launch(launch);
}

static cuda_result submit(const cuda_kernel_node *node, cuda_stream stream) {
  launch *made;
  cuda_result result = check_stream(stream) ?: prepare_launch(&made, node);
  if (result) return result;
  emulator_counts.kernel_launches++;
  enqueue(stream, run, made);
  return CUDA_OK;
}

cuda_result cuLaunchKernel(cuda_function function, unsigned grid_x, unsigned grid_y,
                           unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
                           unsigned shared_bytes, cuda_stream stream, void **arguments,
                           void **extra) {
  cuda_kernel_node node = {
      function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, arguments,
      extra};
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: submit(&node, stream));
}
