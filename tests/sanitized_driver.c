// Runs generated code once, for a build with sanitizers. Every buffer has its exact size.
//
// Standard input holds 64-bit numbers and raw bytes, in the order in which `main` reads them.
// The outputs go to standard output.
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "call.h"

castiron_entry entry;

static void read_exactly(void *to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) exit(2);
}

static size_t number(void) {
  uint64_t value;
  read_exactly(&value, sizeof value);
  return value;
}

// Filled with NaN.
static char *allocate(size_t bytes) {
  void *memory;
  if (posix_memalign(&memory, 64, bytes)) exit(2);
  return memset(memory, 0xff, bytes);
}

static char *blob(void) {
  size_t bytes = number();
  char *memory = allocate(bytes);
  read_exactly(memory, bytes);
  return memory;
}

// Only the tensors in `memory` may be touched, not the gaps between them.
static char *fenced(char *memory) {
  ASAN_POISON_MEMORY_REGION(memory, number());
  for (size_t tensors = number(); tensors > 0; tensors--) {
    char *start = memory + number();
    ASAN_UNPOISON_MEMORY_REGION(start, number());
  }
  return memory;
}

static void run(castiron_context *context, size_t first, size_t count) {
  for (int64_t step = (int64_t)first; step < (int64_t)(first + count); step = *context->next_step) {
    int64_t tasks = entry(context, step, CASTIRON_COUNT_TASKS);
    *context->next_step = step + 1;
    for (int64_t task = 0; task < tasks; task++) {
      context->previous_task = task - 1;
      if (entry(context, step, task)) exit(3);
    }
  }
}

int main(void) {
  size_t steps = number(), inputs = number(), outputs = number();
  void *ports[inputs + outputs];
  size_t output_bytes[outputs];
  for (size_t i = 0; i < inputs; i++) ports[i] = blob();
  for (size_t i = 0; i < outputs; i++) ports[inputs + i] = allocate(output_bytes[i] = number());

  int64_t next_step;
  castiron_context context = {.size = sizeof context, .ports = ports, .next_step = &next_step};
  context.sizes = (int64_t *)(void *)blob();
  context.weights = blob();
  context.scratch = allocate(number());
  context.arena = fenced(allocate(number()));
  size_t packed_bytes = number(), first_packing = number(), packing_steps = number();
  context.packed = memset(allocate(packed_bytes), 0, packed_bytes);
  run(&context, first_packing, packing_steps);
  run(&context, 0, steps);
  for (size_t i = 0; i < outputs; i++) fwrite(ports[inputs + i], 1, output_bytes[i], stdout);
  return 0;
}
