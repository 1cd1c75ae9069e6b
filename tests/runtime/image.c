// Hand-written model code. sample.py describes each method, and numbers the steps in this order.
#include "call.h"

enum {
  BIND_AFFINE,
  AFFINE_SCALE,
  AFFINE_SHIFT,
  BIND_GATHER,
  GATHER,
  BIND_POSITIVES,
  POSITIVES,
  BIND_COLLATZ,
  COLLATZ_START,
  COLLATZ_TEST,
  COLLATZ_HALVE,
  COLLATZ_TRIPLE,
  BIND_ACCUMULATE,
  ACCUMULATE,
  BIND_TRACE,
  TRACE,
  BIND_HALVE,
  HALVE,
  BIND_HANDSHAKE,
  HANDSHAKE,
  BIND_RELAY,
  RELAY_START,
  RELAY_ADD,
  RELAY_REPEAT,
  BIND_MISBEHAVE,
  MISBEHAVE_CHOOSE,
  MISBEHAVE_COUNT,
  BIND_PEEK,
  PEEK,
  BIND_COPY,
  COPY,
};

enum { ROWS = 8, COLUMNS = 16, TABLE = 4 };

typedef const castiron_context *context;

// Waits until `*flag` is set, and gives up after some seconds so that a failing test ends.
static int wait_for(const int64_t *flag) {
  for (int64_t i = 0; i < 20000000000; i++) {
    if (__atomic_load_n(flag, __ATOMIC_ACQUIRE)) return 1;
  }
  return 0;
}

// y = x * scale + shift, by way of the arena.
static int64_t affine(context c, int64_t step, int64_t row) {
  const float *x = c->ports[0], *scale = (const float *)c->weights, *shift = scale + COLUMNS;
  float *y = c->ports[1], *scaled = (float *)c->arena;
  for (int64_t i = row * COLUMNS; i < (row + 1) * COLUMNS; i++) {
    if (step == AFFINE_SCALE) scaled[i] = x[i] * scale[i % COLUMNS];
    if (step == AFFINE_SHIFT) y[i] = scaled[i] + shift[i % COLUMNS];
  }
  return 0;
}

// y[n] = weights[index[n]] + bias[n]
static int64_t bind_gather(context c) {
  c->sizes[2] = c->sizes[0];
  return c->sizes[0] == c->sizes[1] ? 0 : 1;
}

static int64_t gather(context c, int64_t task) {
  int64_t index = ((const int64_t *)c->ports[0])[task];
  if (index < 0) return 2;
  if (index >= TABLE) return 3;
  ((float *)c->ports[2])[task] =
      ((const float *)c->weights)[index] + ((const float *)c->ports[1])[task];
  return 0;
}

// y[2, found]: the places of x's positive values, and the values.
static int64_t positives(context c) {
  const int32_t *x = c->ports[0];
  int32_t *y = c->ports[1];
  int64_t found = 0, written = 0;
  for (int64_t i = 0; i < c->sizes[0]; i++) found += x[i] > 0;
  for (int64_t i = 0; i < c->sizes[0]; i++) {
    if (x[i] <= 0) continue;
    y[written] = (int32_t)i;
    y[found + written++] = x[i];
  }
  c->sizes[2] = found;
  return 0;
}

// How many moves take n to 1. The value lives in a size slot.
static int64_t collatz(context c, int64_t step) {
  int64_t *value = &c->sizes[0], *moves = c->ports[1];
  if (step == COLLATZ_START) {
    *value = *(const int64_t *)c->ports[0];
    *moves = 0;
  } else if (step == COLLATZ_TEST) {
    if (*value == 1) *c->next_step = COLLATZ_TRIPLE + 1 - BIND_COLLATZ;
    if (*value != 1 && *value % 2) *c->next_step = COLLATZ_TRIPLE - BIND_COLLATZ;
  } else {
    *value = step == COLLATZ_HALVE ? *value / 2 : 3 * *value + 1;
    ++*moves;
    *c->next_step = COLLATZ_TEST - BIND_COLLATZ;
  }
  return 0;
}

// state += x; y = state; x *= 2
static int64_t accumulate(context c) {
  float *x = c->ports[0], *y = c->ports[1], *state = (float *)c->state;
  for (int i = 0; i < 4; i++) {
    y[i] = state[i] += x[i];
    x[i] *= 2;
  }
  return 0;
}

// Each task notes its scratch, `previous_task`, and the task that last wrote to that scratch.
// Task t first waits for task `after[t]` to start; -1 waits for none, and -2 for all.
static int64_t trace(context c, int64_t task) {
  int64_t after = ((const int64_t *)c->ports[0])[task], *notes = c->ports[2];
  int64_t *started = c->ports[1], *scratch = (int64_t *)c->scratch;
  __atomic_store_n(&started[task], 1, __ATOMIC_RELEASE);
  for (int64_t other = 0; after != -1 && other < c->sizes[0]; other++) {
    if ((after == other || after == -2) && !wait_for(&started[other])) return 1;
  }
  notes[3 * task] = (int64_t)scratch;
  notes[3 * task + 1] = c->previous_task;
  notes[3 * task + 2] = *scratch;
  *scratch = task;
  return 0;
}

static int64_t bind_trace(context c) {
  c->sizes[2] = c->sizes[0];
  return 0;
}

// Two tasks that wait for each other, so that two threads each halve one value.
static int64_t halve(context c, int64_t task) {
  int64_t *started = c->ports[1];
  __atomic_store_n(&started[task], 1, __ATOMIC_RELEASE);
  if (!wait_for(&started[1 - task])) return 1;
  ((float *)c->ports[2])[task] = ((const float *)c->ports[0])[task] * 0.5f;
  return 0;
}

// Sets flags[0], and waits for someone else to set flags[1].
static int64_t handshake(context c) {
  int64_t *flags = c->ports[0];
  __atomic_store_n(&flags[0], 1, __ATOMIC_RELEASE);
  return wait_for(&flags[1]) ? 0 : 1;
}

// `rounds` times, every cell becomes its neighbour plus one, so each step reads what other workers
// wrote in the one before. Each task also counts its own runs.
static int64_t relay(context c, int64_t step, int64_t task) {
  int64_t count = c->sizes[0], *round = &c->sizes[3];
  int64_t *from = (int64_t *)c->arena + *round % 2 * count;
  int64_t *to = (int64_t *)c->arena + (1 - *round % 2) * count;
  int64_t *runs = c->ports[3];
  if (step == RELAY_START) {
    from[task] = ((const int64_t *)c->ports[0])[task];
    runs[task] = 0;
  } else if (step == RELAY_ADD) {
    ((int64_t *)c->ports[2])[task] = to[task] = from[(task + 1) % count] + 1;
    runs[task]++;
  } else if (++*round < *(const int64_t *)c->ports[1]) {
    *c->next_step = RELAY_ADD - BIND_RELAY;
  }
  return 0;
}

static int64_t bind_relay(context c) {
  c->sizes[1] = c->sizes[2] = c->sizes[0];
  c->sizes[3] = 0;
  return 0;
}

// Breaks the call interface in the way that its input chooses.
static int64_t misbehave(context c) {
  int64_t how = *(const int64_t *)c->ports[0];
  if (how == 1) *c->next_step = 99;
  if (how == 2) c->sizes[0] = 5;
  c->sizes[1] = how == 3 ? -7 : 0;
  return how == 0 ? 42 : 0;
}

// What the arena and scratch hold on entry, and the low bits of every aligned pointer.
static int64_t peek(context c) {
  uint8_t *seen = c->ports[0];
  seen[0] = (uint8_t)c->arena[0];
  seen[1] = (uint8_t)c->scratch[0];
  seen[2] =
      ((uintptr_t)c->weights | (uintptr_t)c->state | (uintptr_t)c->arena | (uintptr_t)c->scratch) %
      64;
  return 0;
}

// Copies input `task` to output `task`. The weights give the count of pairs, and each one's bytes.
static int64_t copy(context c, int64_t task) {
  const int64_t *table = (const int64_t *)c->weights;
  volatile char *to = c->ports[table[0] + task];  // keeps this from becoming a call to memcpy
  for (int64_t i = 0; i < table[1 + task]; i++) to[i] = ((const char *)c->ports[task])[i];
  return 0;
}

static int64_t count_tasks(context c, int64_t step) {
  switch (step) {
    case AFFINE_SCALE:
    case AFFINE_SHIFT:
      return ROWS;
    case GATHER:
    case TRACE:
    case RELAY_START:
    case RELAY_ADD:
      return c->sizes[0];
    case HALVE:
      return 2;
    case MISBEHAVE_COUNT:
      return c->sizes[1];
    case COPY:
      return *(const int64_t *)c->weights;
    default:
      return 1;
  }
}

__attribute__((section(".text.entry"))) int64_t entry(context c, int64_t step, int64_t task) {
  if (task == CASTIRON_COUNT_TASKS) return count_tasks(c, step);
  switch (step) {
    case AFFINE_SCALE:
    case AFFINE_SHIFT:
      return affine(c, step, task);
    case BIND_GATHER:
      return bind_gather(c);
    case GATHER:
      return gather(c, task);
    case BIND_POSITIVES:
      c->sizes[2] = c->sizes[0];
      return 0;
    case POSITIVES:
      return positives(c);
    case COLLATZ_START:
    case COLLATZ_TEST:
    case COLLATZ_HALVE:
    case COLLATZ_TRIPLE:
      return collatz(c, step);
    case ACCUMULATE:
      return accumulate(c);
    case BIND_TRACE:
      return bind_trace(c);
    case TRACE:
      return trace(c, task);
    case HALVE:
      return halve(c, task);
    case HANDSHAKE:
      return handshake(c);
    case BIND_RELAY:
      return bind_relay(c);
    case RELAY_START:
    case RELAY_ADD:
    case RELAY_REPEAT:
      return relay(c, step, task);
    case MISBEHAVE_CHOOSE:
      return misbehave(c);
    case PEEK:
      return peek(c);
    case COPY:
      return copy(c, task);
    default:
      return 0;
  }
}
