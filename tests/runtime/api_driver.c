// Uses castiron.h as an application would, on the file that sample.py makes. It is built with a
// sanitizer, whose hooks count allocations, and with --wrap=mmap64.
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/types.h>

#include "castiron.h"
#include "check.h"

enum { AFFINE, GATHER, POSITIVES, COLLATZ, TRACE = 5, HALVE };

static atomic_long allocations;

void __sanitizer_malloc_hook(const volatile void *memory, size_t bytes) {
  (void)memory, (void)bytes;
  atomic_fetch_add_explicit(&allocations, 1, memory_order_relaxed);
}

#ifdef __linux__
void *__real_mmap64(void *, size_t, int, int, int, off_t);
void *__wrap_mmap64(void *at, size_t bytes, int access, int flags, int descriptor, off_t offset) {
  atomic_fetch_add_explicit(&allocations, 1, memory_order_relaxed);
  return __real_mmap64(at, bytes, access, flags, descriptor, offset);
}
#endif

static castiron_call call_of(uint32_t method, castiron_tensor *tensors, uint32_t count) {
  return (castiron_call){
      .size = sizeof(castiron_call), .method = method, .tensor_count = count, .tensors = tensors};
}

static int refuses(castiron_program *program, castiron_call call, castiron_status status,
                   const char *reason) {
  castiron_message message;
  return castiron_run(program, &call, NULL) == status &&
         castiron_run(program, &call, &message) == status && strstr(message.text, reason);
}

static void *run_affine(void *program) {
  float x[128] = {[127] = 2}, y[128];
  castiron_tensor tensors[] = {{x, sizeof x, NULL}, {y, sizeof y, NULL}};
  uint64_t nanoseconds[3];
  castiron_call call = call_of(AFFINE, tensors, 2);
  call.step_nanoseconds = nanoseconds;
  for (int i = 0; i < 200; i++) {
    CHECK(castiron_run(program, &call, NULL) == CASTIRON_OK);
    CHECK(y[0] == -1 && y[127] == 33);
  }
  return NULL;
}

static void check_description(const castiron_program *program) {
  const castiron_method *gather = castiron_get_method(program, GATHER);
  CHECK(!strcmp(gather->name, "gather") && gather->input_count == 2 && gather->step_count == 2);
  const castiron_port *index = castiron_get_port(program, GATHER, 0);
  CHECK(!strcmp(index->name, "index") && index->dtype == CASTIRON_INT64 && index->rank == 1);
  CHECK(index->element_bytes == 8 && index->dims[0].upper == 1000 && *index->dims[0].name == 'n');
  const castiron_layer *layer = castiron_get_layer(program, GATHER, 1);
  CHECK(!strcmp(layer->module, "gather.0") && !strcmp(layer->source, "model.py:10"));
  CHECK(!strcmp(layer->operators, "mul add") && !strcmp(layer->kernel, "loop"));
  CHECK(layer->flops == 256 && !castiron_get_layer(program, GATHER, 2));
  CHECK(!strcmp(castiron_get_info(program)->target, "baseline"));
  uint64_t bytes;
  const char *note = castiron_get_attachment(program, "note", &bytes);
  CHECK(bytes == 3 && !memcmp(note, "a\0b", 3) && !castiron_get_attachment(program, "not", &bytes));
  CHECK(!castiron_get_method(program, 99) && !castiron_get_port(program, GATHER, 3));
}

static void check_dynamic_sizes(castiron_program *program) {
  int32_t x[] = {0, 5, 0}, y[6];
  int64_t x_shape[] = {3}, y_shape[2];
  castiron_tensor tensors[] = {{x, sizeof x, x_shape}, {NULL, 0, y_shape}};
  castiron_call call = call_of(POSITIVES, tensors, 2);
  CHECK(castiron_bind(program, &call, NULL) == CASTIRON_OK);
  CHECK(tensors[1].bytes == sizeof y && y_shape[0] == 2 && y_shape[1] == 3);
  CHECK(refuses(program, call, CASTIRON_BAD_INPUT, "output 'y' needs 24 bytes, got 0"));
  tensors[1].data = y;
  CHECK(castiron_run(program, &call, NULL) == CASTIRON_OK);
  CHECK(y_shape[1] == 1 && y[0] == 1 && y[1] == 5);
  tensors[1].shape = NULL;
  CHECK(refuses(program, call, CASTIRON_BAD_INPUT, "output 'y' is dynamic"));
}

static void check_mistakes(castiron_program *program) {
  int64_t index[3] = {0, -1}, shape[] = {2}, y_shape[1];
  float bias[2] = {0}, y[2];
  castiron_tensor tensors[] = {{index, 16, shape}, {bias, 8, shape}, {y, 8, y_shape}};
  castiron_call call = call_of(GATHER, tensors, 3);
  CHECK(refuses(program, call, CASTIRON_FAULT, "gather.0 (model.py:10): an index is negative"));
  CHECK(refuses(program, call_of(GATHER, tensors, 2), CASTIRON_BAD_INPUT, "needs 2 input and 1"));
  CHECK(refuses(program, call_of(GATHER, NULL, 3), CASTIRON_BAD_INPUT, "got 0 in all"));
  CHECK(refuses(program, call_of(99, tensors, 3), CASTIRON_BAD_INPUT, "no method 99"));
  CHECK(refuses(program, (castiron_call){0}, CASTIRON_BAD_INPUT, "`size` field"));
  CHECK(refuses(NULL, call, CASTIRON_BAD_INPUT, "null"));
  tensors[0].data = (char *)index + 4;
  CHECK(refuses(program, call, CASTIRON_BAD_INPUT, "input 'index' must be aligned to 8 bytes"));
  shape[0] = -2;
  CHECK(refuses(program, call, CASTIRON_BAD_INPUT, "needs shape [n=0..1000], got [-2]"));
}

static void check_options_from_other_releases(const char *path) {
  castiron_program *program;
  struct {
    castiron_options known;
    uint64_t later;
  } newer = {{.size = sizeof newer, .threads = 1}, 0};
  castiron_options older = {.size = sizeof older.size, .threads = CASTIRON_MAX_THREADS + 1};
  const castiron_options *accepted[] = {&newer.known, &older, NULL};
  for (int i = 0; i < 3; i++) {
    CHECK(castiron_load_file(path, accepted[i], &program, NULL) == CASTIRON_OK);
    castiron_free(program);
  }
  newer.later = 1;
  CHECK(castiron_load_file(path, &newer.known, &program, NULL) == CASTIRON_NEWER && !program);
  older.size = sizeof older;
  CHECK(castiron_load_file(path, &older, &program, NULL) == CASTIRON_BAD_INPUT && !program);
  CHECK(castiron_load_file("", NULL, &program, NULL) == CASTIRON_UNREADABLE);
  CHECK(castiron_load_file(NULL, NULL, &program, NULL) == CASTIRON_BAD_INPUT);
}

static void check_memory(const char *path) {
  static char contents[1 << 16];
  FILE *file = fopen(path, "rb");
  size_t bytes = fread(contents, 1, sizeof contents, file);
  fclose(file);
  castiron_program *program;
  castiron_message message;

  // Of exactly the file's size, so that the sanitizer sees any read past its end.
  char *aligned = memcpy(aligned_alloc(64, bytes), contents, bytes);
  for (size_t at = 0; at < bytes; at++) {
    CHECK(castiron_load_memory(aligned, at, NULL, &program, &message) != CASTIRON_OK);
    aligned[at] = (char)~aligned[at];
    castiron_status status = castiron_load_memory(aligned, bytes, NULL, &program, &message);
    CHECK(status == (at < 8 ? CASTIRON_FOREIGN : CASTIRON_DAMAGED) && !program);
    aligned[at] = (char)~aligned[at];
  }
  CHECK(castiron_load_memory(aligned, bytes, NULL, &program, NULL) == CASTIRON_OK);
  run_affine(program);
  castiron_free(program);
  free(aligned);

  char *odd = (char *)malloc(bytes + 1) + 1;
  memcpy(odd, contents, bytes);
  CHECK(castiron_load_memory(odd, bytes, NULL, &program, NULL) == CASTIRON_OK);
  free(odd - 1);
  run_affine(program);
  castiron_free(program);
}

// Each task waits for all the others, so every thread has started by the time this returns.
static void meet_all_threads(castiron_program *program, int64_t threads) {
  int64_t after[5] = {-2, -2, -2, -2, -2}, started[5] = {0}, notes[15], notes_shape[2];
  castiron_tensor tensors[] = {{after, sizeof after, &threads},
                               {started, sizeof started, &threads},
                               {notes, sizeof notes, notes_shape}};
  castiron_call call = call_of(TRACE, tensors, 3);
  CHECK(castiron_run(program, &call, NULL) == CASTIRON_OK);
}

typedef struct {
  void (*work)(void *, uint32_t), *argument;
  uint32_t worker;
} errand;

static void *run_errand(void *given) {
  errand *ours = given;
  ours->work(ours->argument, ours->worker);
  return NULL;
}

static void on_new_threads(void *calls, void (*work)(void *, uint32_t), void *argument,
                           uint32_t workers) {
  pthread_t threads[3];
  errand errands[3];
  CHECK(workers == 3);
  for (uint32_t w = 0; w < workers; w++) {
    errands[w] = (errand){work, argument, w};
    CHECK(pthread_create(&threads[w], NULL, run_errand, &errands[w]) == 0);
  }
  for (uint32_t w = 0; w < workers; w++) pthread_join(threads[w], NULL);
  ++*(int *)calls;
}

static void one_by_one(void *calls, void (*work)(void *, uint32_t), void *argument,
                       uint32_t workers) {
  while (workers > 0) work(argument, --workers);
  ++*(int *)calls;
}

// Each of its two tasks waits for the other, so two threads must have flushed a denormal.
static void check_denormals(castiron_program *program) {
  float x[] = {1e-38f, 1e-38f}, y[] = {1, 1};
  int64_t started[2] = {0};
  castiron_tensor tensors[] = {{x, 8, NULL}, {started, 16, NULL}, {y, 8, NULL}};
  castiron_call call = call_of(HALVE, tensors, 3);
  CHECK(castiron_run(program, &call, NULL) == CASTIRON_OK && y[0] == 0 && y[1] == 0);
}

static void check_the_callers_pool(const char *path, castiron_parallel_for *parallel_for) {
  int calls = 0;
  castiron_options options = {sizeof options, 3, parallel_for, &calls, .map_file = 1};
  castiron_program *program;
  CHECK(castiron_load_file(path, &options, &program, NULL) == CASTIRON_OK);
  run_affine(program);
  CHECK(calls == 400);
  check_mistakes(program);
  if (parallel_for == on_new_threads) check_denormals(program);
  castiron_free(program);
}

static void check_the_callers_arena(castiron_program *program) {
  castiron_message message;
  uint64_t bytes = castiron_get_info(program)->arena_bytes;
  float *arena = aligned_alloc(64, bytes);
  CHECK(castiron_set_arena(program, arena, bytes - 1, &message) == CASTIRON_BAD_INPUT);
  CHECK(strstr(message.text, "the arena needs"));
  CHECK(castiron_set_arena(program, arena + 1, bytes, &message) == CASTIRON_BAD_INPUT);
  CHECK(strstr(message.text, "aligned"));
  run_affine(program);
  CHECK(castiron_set_arena(program, arena, bytes, NULL) == CASTIRON_OK);
  run_affine(program);
  CHECK(arena[127] == 32);
  free(arena);
}

static castiron_program *_Atomic to_cancel;

static void cancel_on_signal(int number) {
  signal(number, cancel_on_signal);
  castiron_cancel(to_cancel);
}

static void *keep_cancelling(void *by_signal) {
  while (to_cancel) by_signal ? (void)raise(SIGINT) : castiron_cancel(to_cancel);
  return NULL;
}

static void check_cancelling(castiron_program *program, bool by_signal) {
  int64_t never_reaches_one = 0, moves;
  castiron_tensor tensors[] = {{&never_reaches_one, 8, NULL}, {&moves, 8, NULL}};
  pthread_t other;
  to_cancel = program;
  signal(SIGINT, cancel_on_signal);
  CHECK(pthread_create(&other, NULL, keep_cancelling, by_signal ? program : NULL) == 0);
  CHECK(refuses(program, call_of(COLLATZ, tensors, 2), CASTIRON_CANCELLED, "cancelled"));
  to_cancel = NULL;
  pthread_join(other, NULL);
  castiron_cancel(program);  // between calls, so it does nothing
  check_dynamic_sizes(program);
  run_affine(program);
}

// Each call goes round its loop a different number of times.
static void check_a_batch(castiron_program *host) {
  enum { COUNT = 19 };
  castiron_options one_thread = {.size = sizeof one_thread, .threads = 1};
  castiron_program *programs[COUNT] = {host};
  castiron_tensor tensors[COUNT][2];
  castiron_call calls[COUNT];
  const castiron_call *pointers[COUNT];
  int64_t starts[COUNT], moves[COUNT];
  for (int i = 0; i < COUNT; i++) {
    if (i > 0) CHECK(castiron_clone(host, &one_thread, &programs[i], NULL) == CASTIRON_OK);
    starts[i] = 10 + i;
    tensors[i][0] = (castiron_tensor){&starts[i], 8, NULL};
    tensors[i][1] = (castiron_tensor){&moves[i], 8, NULL};
    calls[i] = call_of(COLLATZ, tensors[i], 2);
    pointers[i] = &calls[i];
  }
  long before = allocations;
  CHECK(castiron_run_batch(host, programs, pointers, COUNT, NULL) == CASTIRON_OK);
  CHECK(allocations == before);
  for (int i = 0; i < COUNT; i++) {
    int64_t together = moves[i];
    CHECK(castiron_run(host, &calls[i], NULL) == CASTIRON_OK && moves[i] == together);
  }
  CHECK(castiron_run_batch(host, NULL, NULL, 0, NULL) == CASTIRON_OK);
  CHECK(castiron_run_batch(host, programs, NULL, 1, NULL) == CASTIRON_BAD_INPUT);
  calls[1].method = AFFINE;
  CHECK(castiron_run_batch(host, programs, pointers, 2, NULL) == CASTIRON_BAD_INPUT);
  for (int i = 1; i < COUNT; i++) castiron_free(programs[i]);
}

static void *clone_and_run(void *program) {
  castiron_program *clone;
  CHECK(castiron_clone(program, NULL, &clone, NULL) == CASTIRON_OK);
  run_affine(clone);
  castiron_free(clone);
  return NULL;
}

int main(int count, char **arguments) {
  CHECK(count == 2);
  for (uint64_t threads = 1; threads <= 5; threads++) {
    castiron_options options = {.size = sizeof options, .threads = threads};
    castiron_program *program;
    long before_load = allocations;
    CHECK(castiron_load_file(arguments[1], &options, &program, NULL) == CASTIRON_OK);
    // A sanitizer allocates for each thread as it starts.
    if (threads > 1) meet_all_threads(program, (int64_t)threads);
    long after_load = allocations;
    CHECK(after_load > before_load + 4);  // more than its mappings, so both hooks are in place
    check_description(program);
    run_affine(program);
    check_dynamic_sizes(program);
    check_mistakes(program);
    castiron_reset(program);
    CHECK(allocations == after_load);

    pthread_t other;
    CHECK(pthread_create(&other, NULL, clone_and_run, program) == 0);
    run_affine(program);
    pthread_join(other, NULL);
    check_a_batch(program);
    check_cancelling(program, threads % 2);
    check_the_callers_arena(program);
    castiron_free(program);
  }
  check_options_from_other_releases(arguments[1]);
  check_memory(arguments[1]);
  check_the_callers_pool(arguments[1], on_new_threads);
  check_the_callers_pool(arguments[1], one_by_one);
  puts("passed");
}
