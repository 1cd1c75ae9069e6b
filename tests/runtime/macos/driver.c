// Prints what system_macos.c makes of the machine. With an argument, it checks its memory instead.
#include <string.h>

#include "../check.h"
#include "system.h"

enum { MEGABYTE = 1 << 20 };

static char image[MEGABYTE];

static bool all_are(const char *start, uint64_t bytes, char value) {
  return start[0] == value && memcmp(start, start + 1, bytes - 1) == 0;
}

static castiron_status map(region *code, uint64_t bytes, char value, castiron_message *message) {
  return system_map_code(code, memset(image, value, bytes), bytes, message);
}

static void check_that_models_share_the_region(void) {
  enum { MODELS = 10 };
  region code[MODELS] = {0};
  uint64_t bytes[MODELS] = {0};
  for (int turn = 0; turn < 100; turn++) {
    int model = rand() % MODELS;
    CHECK(!bytes[model] || all_are(code[model].start, bytes[model], (char)model));
    system_release(code[model]);
    bytes[model] = 1 + (uint64_t)rand() % (MEGABYTE / 4);
    CHECK(map(&code[model], bytes[model], (char)model, NULL) == CASTIRON_OK);
  }
  for (int model = 0; model < MODELS; model++) system_release(code[model]);
}

static void check_zeroing(void) {
  region memory;
  CHECK(system_reserve(&memory, MEGABYTE + 1, 0, "a test", NULL) == CASTIRON_OK);
  CHECK(memory.bytes == MEGABYTE + 16384);
  for (uint64_t bytes = 10; bytes < MEGABYTE; bytes *= 10) {
    memset(memory.start, 1, memory.bytes);
    system_zero(memory, 5000, bytes);
    CHECK(all_are(memory.start, 5000, 1) && all_are(memory.start + 5000, bytes, 0));
    CHECK(all_are(memory.start + 5000 + bytes, memory.bytes - 5000 - bytes, 1));
  }
  system_release(memory);
}

int main(int argc, char **argv) {
  (void)argv;
  if (argc == 1) return printf("%u %d\n", system_usable_cores(""), system_saves_avx512()) < 0;
  check_zeroing();
  region code;
  castiron_message message;
  int models = 0;
  for (; map(&code, 1, 0, &message) == CASTIRON_OK; models++) {
    if (models == 0) check_that_models_share_the_region();
  }
  printf("%d models, and then: %s\n", models, message.text);
}
