// Stresses the pool with tasks that, unlike those in an image, a sanitizer can see into.
#define _DEFAULT_SOURCE
#include <unistd.h>

#include "check.h"
#include "pool.h"

enum { MOST_THREADS = 5, MOST_TASKS = 23, STEPS = 3000, SCRATCH_WORDS = 16 };

// Plain memory: only the pool orders these accesses.
static int64_t cells[2][MOST_TASKS], scratch[MOST_THREADS * SCRATCH_WORDS];
static int64_t previous_count, first_faulty, slow_task;

static CASTIRON_CALL int64_t entry(const castiron_context *context, int64_t step, int64_t task) {
  int64_t *mine = (int64_t *)context->scratch;
  CHECK(context->previous_task == -1 || (mine[0] == step && mine[1] == context->previous_task));
  mine[0] = step, mine[1] = task;
  for (int64_t i = 0; i < previous_count; i++) CHECK(cells[(step + 1) % 2][i] == step - 1);
  CHECK(cells[step % 2][task] != step);
  cells[step % 2][task] = step;
  if (task == 0 && slow_task > 0) usleep(1000);  // leaves the slow task to another worker
  if (task == slow_task) usleep(8000);           // long enough for the caller to fall asleep
  return task >= first_faulty ? task + 1 : 0;
}

int main(void) {
  int64_t step = 0;
  for (uint32_t threads = 1; threads <= MOST_THREADS; threads++) {
    castiron_context context = {.scratch = (char *)scratch};
    castiron_options options = {.threads = threads};
    for (int i = 0; i < 50; i++) pool_free(pool_create(&options, entry, true));

    thread_pool *pool = pool_create(&options, entry, true);
    pool_set_context(pool, &context, SCRATCH_WORDS * 8);
    for (int i = 0; i < STEPS; i++) {
      if (i % 300 == 0) usleep(2000);  // long enough for the workers to fall asleep
      int64_t count = rand() % (MOST_TASKS + 1);
      first_faulty = rand() % (8 * MOST_TASKS);
      slow_task = i % 300 == 150 ? count - 1 : -1;
      pool_begin_call(pool);
      int64_t fault = pool_run(pool, ++step, count);
      pool_end_call(pool);
      CHECK(fault == (first_faulty < count ? first_faulty + 1 : 0));
      previous_count = fault ? first_faulty : count;
    }
    pool_free(pool);
  }
  puts("passed");
}
