// Devices, their primary contexts, and errors.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "driver.h"

enum { MOST_DEVICES = 8, DEEPEST_STACK = 16 };

struct settings emulator_settings;
struct counts emulator_counts;

struct cuda_context_ {
  int references;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static requirement entered;
static bool is_initialised;
static struct cuda_context_ contexts[MOST_DEVICES];
static cuda_result fault;
static char fault_text[512];
static uint64_t seed;
static _Thread_local cuda_context stack[DEEPEST_STACK];
static _Thread_local int depth;

// How a child process gets its parent's settings.
__attribute__((constructor)) static void read_settings(void) {
  char *text = getenv("CASTIRON_EMULATED_GPU");
  if (!text) return;
  emulator_settings.devices = strtoll(text, &text, 10);
  emulator_settings.capability = strtoll(text, &text, 10);
  emulator_settings.memory_bytes = strtoll(text, &text, 10);
  emulator_settings.version = strtoll(text, &text, 10);
}

cuda_result enter(requirement requirement) {
  pthread_mutex_lock(&lock);
  entered = requirement;
  if (requirement >= NEEDS_INIT && !is_initialised) return CUDA_NOT_INITIALIZED;
  if (requirement >= NEEDS_CONTEXT && !depth) return INVALID_CONTEXT;
  if (requirement >= NEEDS_CONTEXT && !stack[depth - 1]->references) return CONTEXT_IS_DESTROYED;
  return requirement == NEEDS_SOUND_CONTEXT ? fault : CUDA_OK;
}

cuda_result leave(cuda_result result) {
  if (!result && entered >= NEEDS_CONTEXT) result = fault;
  pthread_mutex_unlock(&lock);
  return result;
}

int current_device(void) { return (int)(stack[depth - 1] - contexts); }
bool has_fault(void) { return fault != CUDA_OK; }
uint64_t next_seed(void) { return seed++; }

void set_fault(cuda_result result, const char *text) {
  fault = result;
  snprintf(fault_text, sizeof fault_text, "%s", text);
}

// A fault that nothing has reported yet is forgotten too.
static cuda_result reset(void) {
  finish_all_work();
  fault = CUDA_OK;
  seed = 0;
  return CUDA_OK;
}

EXPORTED cuda_result emulator_reset(void) { return leave(enter(NEEDS_NOTHING) ?: reset()); }

static cuda_result initialise(unsigned flags) {
  if (flags) return INVALID_VALUE;
  if (emulator_settings.devices < 1) return CUDA_NO_DEVICE;
  is_initialised = true;
  return CUDA_OK;
}

cuda_result cuInit(unsigned flags) { return leave(enter(NEEDS_NOTHING) ?: initialise(flags)); }

static cuda_result give(int *place, int64_t value) {
  if (!place) return INVALID_VALUE;
  *place = (int)value;
  return CUDA_OK;
}

cuda_result cuDriverGetVersion(int *version) { return give(version, emulator_settings.version); }

static const char *text_of(cuda_result result) {
  switch (result) {
    case CUDA_OK:
      return "no error";
    case INVALID_VALUE:
      return "invalid argument";
    case CUDA_OUT_OF_MEMORY:
      return "out of memory";
    case CUDA_NOT_INITIALIZED:
      return "initialization error";
    case CUDA_NO_DEVICE:
      return "no CUDA-capable device is detected";
    case INVALID_DEVICE:
      return "invalid device ordinal";
    case INVALID_CONTEXT:
      return "invalid device context";
    case INVALID_PTX:
      return "a PTX JIT compilation failed";
    case INVALID_HANDLE:
      return "invalid resource handle";
    case NOT_FOUND:
      return "named symbol not found";
    case NOT_READY:
      return "device not ready";
    case CONTEXT_IS_DESTROYED:
      return "context is destroyed";
    case NOT_SUPPORTED:
      return "operation not supported";
    case ILLEGAL_ADDRESS:
    case ILLEGAL_INSTRUCTION:
    case MISALIGNED_ADDRESS:
    case INVALID_ADDRESS_SPACE:
    case LAUNCH_FAILED:
      return fault_text;
    default:
      return NULL;
  }
}

cuda_result cuGetErrorString(cuda_result result, const char **text) {
  return text && (*text = text_of(result)) ? CUDA_OK : INVALID_VALUE;
}

static int64_t device_count(void) { return min(emulator_settings.devices, MOST_DEVICES); }

static cuda_result enter_device(cuda_device device) {
  return enter(NEEDS_INIT) ?: within(device, device_count()) ? CUDA_OK : INVALID_DEVICE;
}

cuda_result cuDeviceGetCount(int *count) {
  return leave(enter(NEEDS_INIT) ?: give(count, device_count()));
}

cuda_result cuDeviceGet(cuda_device *device, int ordinal) {
  return leave(enter_device(ordinal) ?: give(device, ordinal));
}

static cuda_result give_name(char *name, int bytes) {
  if (!name || bytes < 1) return INVALID_VALUE;
  snprintf(name, (size_t)bytes, "castiron's emulator");
  return CUDA_OK;
}

cuda_result cuDeviceGetName(char *name, int bytes, cuda_device device) {
  return leave(enter_device(device) ?: give_name(name, bytes));
}

static cuda_result give_attribute(int *value, int attribute) {
  if (attribute == CUDA_DEVICE_MAJOR) return give(value, emulator_settings.capability / 10);
  if (attribute == CUDA_DEVICE_MINOR) return give(value, emulator_settings.capability % 10);
  return NOT_SUPPORTED;
}

cuda_result cuDeviceGetAttribute(int *value, int attribute, cuda_device device) {
  return leave(enter_device(device) ?: give_attribute(value, attribute));
}

static cuda_result retain(cuda_context *context, cuda_device device) {
  if (!context) return INVALID_VALUE;
  *context = &contexts[device];
  contexts[device].references++;
  emulator_counts.context_references++;
  return CUDA_OK;
}

cuda_result cuDevicePrimaryCtxRetain(cuda_context *context, cuda_device device) {
  return leave(enter_device(device) ?: retain(context, device));
}

// What a destroyed context held stays in the counts, so that leaks show.
static cuda_result release(cuda_device device) {
  if (!within(device, MOST_DEVICES)) return INVALID_DEVICE;
  if (!contexts[device].references) return INVALID_CONTEXT;
  contexts[device].references--;
  return --emulator_counts.context_references ? CUDA_OK : reset();
}

cuda_result cuDevicePrimaryCtxRelease_v2(cuda_device device) {
  return leave(enter(NEEDS_INIT) ?: release(device));
}

static cuda_result push(cuda_context context) {
  if (context < contexts || context >= contexts + MOST_DEVICES) return INVALID_CONTEXT;
  if (depth == DEEPEST_STACK) return CUDA_OUT_OF_MEMORY;
  stack[depth++] = context;
  return CUDA_OK;
}

cuda_result cuCtxPushCurrent_v2(cuda_context context) {
  return leave(enter(NEEDS_INIT) ?: push(context));
}

static cuda_result pop(cuda_context *context) {
  if (!depth) return INVALID_CONTEXT;
  depth--;
  if (context) *context = stack[depth];
  return CUDA_OK;
}

cuda_result cuCtxPopCurrent_v2(cuda_context *context) {
  return leave(enter(NEEDS_INIT) ?: pop(context));
}
