#include "reorder.h"

enum { BATCH = 16 };
typedef double batch_doubles __attribute__((vector_size(BATCH * sizeof(double))));
typedef float batch_floats __attribute__((vector_size(BATCH * sizeof(float))));
typedef uint32_t batch_words __attribute__((vector_size(BATCH * sizeof(uint32_t))));
typedef uint16_t batch_halves __attribute__((vector_size(BATCH * sizeof(uint16_t))));

static inline void copy_run(char *to, const char *from, int64_t bytes) {
#define COPY_PIECE(size) __builtin_memcpy(to, from, size), to += size, from += size
  for (int64_t left = bytes; left >= 32; left -= 32) COPY_PIECE(32);
  if (bytes & 16) COPY_PIECE(16);
  if (bytes & 8) COPY_PIECE(8);
  if (bytes & 4) COPY_PIECE(4);
  if (bytes & 2) COPY_PIECE(2);
  if (bytes & 1) *to = *from;
#undef COPY_PIECE
}

// They must be finite. No step makes a denormal of a float16, which the thread might flush.
static inline batch_floats widened(reorder_conversion conversion, batch_halves halves) {
  batch_words bits = __builtin_convertvector(halves, batch_words);
  if (conversion == BFLOAT16_TO_FLOAT32) return (batch_floats)(bits << 16);
  // A denormal gets the least exponent, and then loses the leading one that this implies.
  batch_words is_denormal = (batch_words)((bits & 0x7c00) == 0), least = is_denormal & 113 << 23;
  batch_words size = ((bits & 0x7fff) << 13) + (112 << 23) + (is_denormal & 1 << 23);
  return (batch_floats)((batch_words)((batch_floats)size - (batch_floats)least) | bits >> 15 << 31);
}

static inline batch_floats gather(reorder_conversion conversion, const char *from, int64_t pitch,
                                  int64_t count) {
  batch_floats x = {0};
  if (conversion == FLOAT16_TO_FLOAT32 || conversion == BFLOAT16_TO_FLOAT32) {
    batch_halves halves = {0};
    if (count == BATCH && pitch == sizeof(uint16_t)) {
      __builtin_memcpy(&halves, from, sizeof halves);
    } else {
      for (int64_t i = 0; i < count; i++) {
        halves[i] = *(const uint16_t *)(const void *)(from + i * pitch);
      }
    }
    x = widened(conversion, halves);
  } else if (conversion != FLOAT32_TO_FLOAT32) {
    for (int64_t i = 0; i < count; i++) x[i] = (int8_t)from[i * pitch];
  } else if (count == BATCH && pitch == sizeof(float)) {
    __builtin_memcpy(&x, from, sizeof x);
  } else {
    for (int64_t i = 0; i < count; i++) x[i] = *(const float *)(const void *)(from + i * pitch);
  }
  return x;
}

static inline void scatter(reorder_conversion conversion, char *to, int64_t pitch, int64_t count,
                           batch_floats x) {
  if (conversion == INT8_TO_INT16) {
    for (int64_t i = 0; i < count; i++) *(int16_t *)(void *)(to + i * pitch) = (int16_t)x[i];
  } else if (count == BATCH && pitch == sizeof(float)) {
    __builtin_memcpy(to, &x, sizeof x);
  } else {
    for (int64_t i = 0; i < count; i++) *(float *)(void *)(to + i * pitch) = x[i];
  }
}

// In double precision, so that each point is rounded once.
static void convert(const reorder_tables *t, const reorder *r, const reorder_loop *loop,
                    int64_t count, const char *from, char *to) {
  const int64_t *tap_places = t->offsets + r->places, *point_places = tap_places + r->taps;
  batch_doubles taps[MOST_TRANSFORMED_TAPS];
  for (int tap = 0; tap < r->taps; tap++) {
    batch_floats x = gather(r->conversion, from + tap_places[tap], loop->from_pitch, count);
    taps[tap] = __builtin_convertvector(x, batch_doubles);
  }
  for (int point = 0; point < r->points; point++) {
    const double *row = t->matrices + r->matrix + point * r->taps;
    batch_doubles sum = {0};
    for (int tap = 0; tap < r->taps; tap++) sum += row[tap] * taps[tap];
    batch_floats x = __builtin_convertvector(sum, batch_floats);
    scatter(r->conversion, to + point_places[point], loop->to_pitch, count, x);
  }
}

typedef struct {
  const reorder_tables *tables;
  const reorder *reorder;
  const reorder_loop *last;
} reorder_job;

static inline void run_last(reorder_job j, int64_t count, const char *from, char *to) {
  if (j.reorder->conversion == COPY) {
    copy_run(to, from, count);
    return;
  }
  for (int64_t i = 0; i < count; i += BATCH) {
    convert(j.tables, j.reorder, j.last, count - i < BATCH ? count - i : BATCH,
            from + i * j.last->from_pitch, to + i * j.last->to_pitch);
  }
}

static void run_turns(const reorder_job *job, const reorder_loop *loop, int64_t first, int64_t end,
                      const char *from, char *to) {
  const reorder_job j = *job;
  const reorder_loop l = *loop;
  if (loop == j.last) {
    run_last(j, end - first, from + first * l.from_pitch, to + first * l.to_pitch);
    return;
  }
  const int64_t *pairs = j.tables->offsets, inner = loop[1].count;
  for (int64_t i = first; i < end; i++) {
    const char *source = from + (l.listed < 0 ? i * l.from_pitch : pairs[l.listed + 2 * i]);
    char *target = to + (l.listed < 0 ? i * l.to_pitch : pairs[l.listed + 2 * i + 1]);
    if (loop + 1 == j.last) {
      run_last(j, inner, source, target);
    } else {
      run_turns(job, loop + 1, 0, inner, source, target);
    }
  }
}

int64_t reorder_step(const reorder_tables *t, int64_t step, int64_t task) {
  if (task == CASTIRON_COUNT_TASKS) return t->first_tasks[step + 1] - t->first_tasks[step];
  task += t->first_tasks[step];
  const reorder *r = t->reorders;
  for (int64_t count = t->reorder_count; count > 1; count -= count / 2) {
    if (r[count / 2].first_task <= task) r += count / 2;
  }
  const reorder_loop *loop = t->loops + r->first_loop;
  const reorder_job job = {t, r, loop + r->depth - 1};
  int64_t first = (task - r->first_task) * r->task_turns, end = first + r->task_turns;
  run_turns(&job, loop, first, end < loop->count ? end : loop->count, t->context->weights + r->from,
            t->context->packed + r->to);
  return 0;
}
