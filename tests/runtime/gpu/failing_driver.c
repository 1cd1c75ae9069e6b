// Uses a file on the stand-in, with each driver call and each allocation failing in turn. Every
// failure must be reported, leave the program usable, and leak nothing.
#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

#include "../check.h"
#include "castiron.h"
#include "cuda_driver.h"

static long countdown;  // the operation that brings it to 0 fails
static bool fails(void) { return --countdown == 0; }

void *__real_calloc(size_t count, size_t bytes);
void *__real_realloc(void *memory, size_t bytes);
void *__wrap_calloc(size_t count, size_t bytes) {
  return fails() ? NULL : __real_calloc(count, bytes);
}
void *__wrap_realloc(void *memory, size_t bytes) {
  return fails() ? NULL : __real_realloc(memory, bytes);
}

// Every argument of the driver's is an integer or a pointer, so one signature forwards them all.
#define WORDS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k
#define INTERPOSE(symbol, parameters)                          \
  static cuda_result (*real_##symbol)(WORDS);                  \
  static cuda_result fallible_##symbol(WORDS) {                \
    if (may_fail(#symbol) && fails()) return countdown_result; \
    return real_##symbol(a, b, c, d, e, f, g, h, i, j, k);     \
  }

static cuda_result countdown_result;

// Nothing could be done if giving something up failed.
static bool may_fail(const char *symbol) {
  const char *const never[] = {"Free", "Destroy", "Unload", "Release", "Pop", "ErrorString"};
  for (size_t i = 0; i < sizeof never / sizeof *never; i++) {
    if (strstr(symbol, never[i])) return false;
  }
  return true;
}

CUDA_FUNCTIONS(INTERPOSE)

void *__wrap_system_find_symbol(void *library, const char *name) {
  void *found = dlsym(library, name);
  cuda_result (*ours)(WORDS) = NULL;
#define MATCH(symbol, parameters)                 \
  if (strcmp(name, #symbol) == 0) {               \
    memcpy(&real_##symbol, &found, sizeof found); \
    ours = fallible_##symbol;                     \
  }
  CUDA_FUNCTIONS(MATCH)
  memcpy(&found, &ours, sizeof found);
  return found;
}

enum { BRANCHES, GATHER, POSITIVES, ACCUMULATE };

static castiron_message message;

// A call that meets the failure is made again, and must then work.
static castiron_status run(castiron_program *program, castiron_call call) {
  call.size = sizeof call;
  long before = countdown;
  message.text[0] = 0;
  if (call.method == ACCUMULATE) castiron_reset(program);
  castiron_status status = castiron_run(program, &call, &message);
  CHECK(status == CASTIRON_OK || message.text[0]);
  return status != CASTIRON_OK && before > 0 && countdown <= 0 ? run(program, call) : status;
}

static void use(castiron_program *program) {
  float x[40] = {1, 2}, y[40];
  uint64_t times[4];
  const uint8_t on_host[] = {0, 0};
  for (int64_t count = 2; count <= 40; count += 19) {
    int64_t shapes[] = {count, 0};
    castiron_tensor tensors[] = {{x, sizeof x, shapes}, {y, sizeof y, shapes + 1}};
    castiron_call call = {.tensor_count = 2, .tensors = tensors};
    if (count == 21) call.on_device = on_host;  // and so on the default stream
    if (count == 40) call.step_nanoseconds = times;
    y[1] = 0;
    CHECK(run(program, call) == CASTIRON_OK && y[1] == 10);
  }

  int64_t index = -1, one = 1, size, count;
  castiron_tensor gather[] = {{&index, 8, &one}, {y, 4, &size}};
  castiron_call call = {.method = GATHER, .tensor_count = 2, .tensors = gather};
  CHECK(run(program, call) == CASTIRON_FAULT);
  index = 3;
  CHECK(run(program, call) == CASTIRON_OK && y[0] == 7);

  int32_t value = 6, kept = 0;
  castiron_tensor positives[] = {{&value, 4, &one}, {&kept, 4, &size}, {&count, 8, NULL}};
  call = (castiron_call){.method = POSITIVES, .tensor_count = 3, .tensors = positives};
  CHECK(run(program, call) == CASTIRON_OK && kept == 6 && count == 1);

  castiron_tensor accumulate[] = {{x, 16, NULL}, {y, 16, NULL}};
  call = (castiron_call){.method = ACCUMULATE, .tensor_count = 2, .tensors = accumulate};
  CHECK(run(program, call) == CASTIRON_OK && y[0] == 11);
  CHECK(run(program, call) == CASTIRON_OK && y[0] == 12);
  CHECK(castiron_set_arena(program, x, UINT64_MAX, NULL) == CASTIRON_BAD_INPUT);
}

int main(int argc, char **argv) {
  CHECK(argc == 3);
  const int64_t *live = dlsym(dlopen(argv[2], RTLD_NOW), "emulator_counts");
  castiron_options options = {.size = sizeof options, .threads = 1, .gpu_driver = argv[2]};
  long turn = 0;
  do {
    countdown = ++turn;
    countdown_result = turn % 2 ? CUDA_OUT_OF_MEMORY : 999;
    castiron_program *program, *clone = NULL;
    message.text[0] = 0;
    if (castiron_load_file(argv[1], &options, &program, &message) == CASTIRON_OK &&
        castiron_clone(program, &options, &clone, &message) == CASTIRON_OK) {
      use(clone);
    } else {
      CHECK(countdown <= 0 && message.text[0]);
    }
    long left = countdown;
    countdown = 0;
    castiron_free(program);
    castiron_free(clone);
    countdown = left;
    for (int i = 0; i < 5; i++) CHECK(live[i] == 0);
  } while (countdown <= 0);
  printf("%ld\n", turn);
}
