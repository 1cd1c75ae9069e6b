// Reads a file of many blocks on several threads. It is built with --wrap=system_start_thread.
#include <string.h>

#include "check.h"
#include "file.h"
#include "reading.h"

static int threads_started;

bool __real_system_start_thread(system_thread *, void (*)(void *), void *);
bool __wrap_system_start_thread(system_thread *thread, void (*body)(void *), void *argument) {
  threads_started++;
  return __real_system_start_thread(thread, body, argument);
}

static void unused_pool(void *pool, void (*work)(void *, uint32_t), void *argument,
                        uint32_t workers) {
  (void)pool, (void)work, (void)argument, (void)workers;
}

// Returns how many threads it took.
static int check_read(const char *path, castiron_options options) {
  iron_file file;
  threads_started = 0;
  CHECK(file_read(&file, path, &options, NULL) == CASTIRON_OK);
  system_release(file.owned);
  return 1 + threads_started;
}

static void check_a_file_that_shrinks(const char *path) {
  system_file descriptor;
  uint64_t bytes;
  region memory;
  castiron_message message;
  CHECK(system_open(path, &descriptor, &bytes, NULL) == CASTIRON_OK);
  CHECK(system_allocate(&memory, 2 * bytes, "", NULL) == CASTIRON_OK);
  file_reading *reading = reading_start(descriptor, memory.start, 2 * bytes, 4);
  CHECK(reading_await(reading, bytes / 2, NULL) == CASTIRON_OK);
  CHECK(reading_await(reading, 2 * bytes, &message) == CASTIRON_UNREADABLE);
  CHECK(strstr(message.text, "shrank"));
  reading_stop(reading);

  // No helper may outlive an early stop, or it would write to memory that has gone.
  reading_stop(reading_start(descriptor, memory.start, bytes, 4));
  system_release(memory);
  system_close(descriptor);
}

int main(int count, char **arguments) {
  CHECK(count == 2);
  const char *path = arguments[1];
  CHECK(check_read(path, (castiron_options){.threads = 1}) == 1);
  CHECK(check_read(path, (castiron_options){.threads = 2}) == 2);
  CHECK(check_read(path, (castiron_options){.threads = 1000}) == 3);  // it has work for no more
  CHECK(check_read(path, (castiron_options){.threads = 2, .parallel_for = unused_pool}) == 1);
  check_a_file_that_shrinks(path);
  puts("passed");
}
