// Hand-written host code that launches kernels.c. sample.py numbers the steps in this order.
#include "call.h"

// clang-format off
enum {
  BIND_BRANCHES, LEFT, RIGHT, JOIN,
  BIND_GATHER, COPY_INDEX, GATHER,
  BIND_POSITIVES, POSITIVES,
  BIND_ACCUMULATE, ACCUMULATE,
  BIND_DOUBLE, READ_ROUNDS, DOUBLE, DOUBLE_AGAIN,
  BIND_COPY, COPY,
  BIND_DELEGATE, DELEGATE,
  BIND_SUM, SUM,
};
// clang-format on

enum { THREADS = 32, LARGE_SHARED_BYTES = 60 << 10, HALF_ARENA = 4096, FLOAT32 = 1 };

typedef const castiron_context *context;

#define TRY(call)              \
  do {                         \
    int64_t result = (call);   \
    if (result) return result; \
  } while (0)

static int64_t launch(context c, castiron_launch what, void *to, const void *x, const void *y,
                      int64_t count) {
  // Only `gather` takes the last two, and it is its method's step 2.
  int64_t arguments[] = {(int64_t)to, (int64_t)x, (int64_t)y, count, (int64_t)c->device_flags,
                         2l << 32};
  what.arguments = arguments;
  what.argument_count = what.may_fault ? 6 : 4;
  what.blocks = count ? (count + THREADS - 1) / THREADS : 1;
  what.threads = THREADS;
  return c->launch(c->runtime, &what);
}

static castiron_launch kernel(const char *name, uint32_t position, const uint32_t *after,
                              uint32_t after_count) {
  return (castiron_launch){.kernel = name,
                           .position = position,
                           .after = after,
                           .after_count = after_count,
                           .may_fault = name[0] == 'g',
                           .shared_bytes = name[0] == 'a' ? LARGE_SHARED_BYTES : 0};
}

// sizes[0] is the input's length, and sizes[1] the output's.
static int64_t positives(context c) {
  int32_t *values = (int32_t *)c->scratch;
  TRY(c->to_host(c->runtime, values, c->ports[0], c->sizes[0] * 4));
  int64_t count = 0;
  for (int64_t i = 0; i < c->sizes[0]; i++) {
    if (values[i] > 0) values[count++] = values[i];
  }
  c->sizes[1] = count;
  TRY(c->to_device(c->runtime, c->ports[1], values, count * 4));
  return c->to_device(c->runtime, c->ports[2], &count, sizeof count);
}

static int64_t delegate(context c) {
  static const int64_t shape[] = {4};
  float *x = (float *)c->scratch, *y = x + 4;
  castiron_call_operand operands[] = {{x, shape, 1, FLOAT32}, {y, shape, 1, FLOAT32}};
  const uint32_t first[] = {0};
  TRY(launch(c, kernel("multiply", 0, 0, 0), c->arena, c->ports[0], c->weights, 4));
  TRY(c->to_host(c->runtime, x, c->arena, 16));
  TRY(c->run_region(c->runtime, 0, operands, 1, 1));
  TRY(c->to_device(c->runtime, c->arena, y, 16));
  // Its graph goes on past the copies.
  return launch(c, kernel("multiply", 1, first, 1), c->ports[1], c->arena, c->weights, 4);
}

__attribute__((section(".text.entry"))) int64_t entry(context c, int64_t step, int64_t task) {
  if (task == CASTIRON_COUNT_TASKS) return 1;
  const uint32_t first[] = {0}, both[] = {0, 1, 1};
  const float *weights = (const float *)c->weights;  // 2, 3, 5, 7
  char *left = c->arena, *right = left + HALF_ARENA;
  void *x = c->ports[0], *y = c->ports[1];
  int64_t count = c->sizes[0], *rounds = &c->sizes[2];
  switch (step) {
    case BIND_BRANCHES:
    case BIND_GATHER:
    case BIND_POSITIVES:
    case BIND_COPY:
      c->sizes[1] = count;
      castiron_report_working_bytes(c, count << 12);
      return 0;
    case LEFT:
      return launch(c, kernel("multiply", 0, 0, 0), left, x, weights, count);
    case RIGHT:
      return launch(c, kernel("multiply", 1, 0, 0), right, x, weights + 1, count);
    case JOIN:
      return launch(c, kernel("add", 2, both, 3), y, left, right, count);
    case COPY_INDEX:
      return launch(c, kernel("duplicate", 0, 0, 0), left, x, 0, count * 8);
    case GATHER:
      return launch(c, kernel("gather", 1, first, 1), y, left, weights, count);
    case POSITIVES:
      return positives(c);
    case ACCUMULATE:
      TRY(launch(c, kernel("add", 0, 0, 0), c->state, c->state, x, 4));
      TRY(launch(c, kernel("multiply", 1, first, 1), x, x, weights, 4));
      return launch(c, kernel("duplicate", 2, first, 1), y, c->state, 0, 16);
    case READ_ROUNDS:
      TRY(launch(c, kernel("duplicate", 0, 0, 0), c->ports[2], x, 0, 16));
      return c->to_host(c->runtime, rounds, c->ports[1], 8);
    case DOUBLE:
      return launch(c, kernel("multiply", 0, 0, 0), c->ports[2], c->ports[2], weights, 4);
    case DOUBLE_AGAIN:
      if (--*rounds > 0) *c->next_step = DOUBLE - BIND_DOUBLE;
      return 0;
    case COPY:
      return launch(c, kernel("duplicate", 0, 0, 0), y, x, 0, count * 2);
    case DELEGATE:
      return delegate(c);
    case SUM:
      return launch(c, kernel("add", 0, 0, 0), c->ports[2], c->ports[0], c->ports[1], 4);
    default:
      return 0;
  }
}
