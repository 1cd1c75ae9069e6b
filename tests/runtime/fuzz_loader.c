// A libFuzzer target: loads a file, reads all that it tells, and runs its self-test. The checksums
// are made right first, so that mutations reach what lies behind them. No code of the file's runs.
#define _POSIX_C_SOURCE 200809L
#include <string.h>

#include "call.h"
#include "check.h"
#include "format.h"
#include "hash.h"
#include "message.h"
#include "runner/self_test.h"
#include "system.h"

static long loaded;

static int64_t idle_code(const castiron_context *context, int64_t step, int64_t task) {
  (void)context, (void)step;
  return task == CASTIRON_COUNT_TASKS;
}

castiron_status __wrap_system_map_code(region *memory, const char *image, uint64_t bytes,
                                       castiron_message *message) {
  (void)message, (void)*(const volatile char *)(image + bytes - 1);
  *memory = (region){(char *)(uintptr_t)idle_code, 0};
  return CASTIRON_OK;
}

// A file may ask for any amount of memory. Refusing all but a little keeps each run short.
enum { MOST_BYTES = 1 << 14 };

void *__real_calloc(size_t count, size_t width);
void *__wrap_calloc(size_t count, size_t width) {
  return count > MOST_BYTES / width ? NULL : __real_calloc(count, width);
}

void *__wrap_aligned_alloc(size_t alignment, size_t bytes) {
  void *start;
  return bytes > MOST_BYTES || posix_memalign(&start, alignment, bytes) ? NULL
                                                                        : memset(start, 0, bytes);
}

// From the heap, where the sanitizer knows each block's exact size.
castiron_status __wrap_system_allocate(region *memory, uint64_t bytes, const char *purpose,
                                       castiron_message *message) {
  char *start = aligned_alloc(64, bytes);
  if (!start) return fail(message, CASTIRON_NO_MEMORY, "%s", purpose);
  *memory = (region){start, bytes + 1};
  return CASTIRON_OK;
}

castiron_status __wrap_system_reserve(region *memory, uint64_t bytes, uint64_t dense_bytes,
                                      const char *purpose, castiron_message *message) {
  (void)dense_bytes;
  return __wrap_system_allocate(memory, bytes, purpose, message);
}

void __wrap_system_release(region memory) {
  if (memory.bytes) free(memory.start);
}

static uint64_t hash(const char *file, uint64_t bytes, uint64_t begin, uint64_t end) {
  return begin <= end && end <= bytes ? hash_finish(hash_start(), file + begin, end - begin) : 0;
}

static void seal(char *file, uint64_t bytes) {
  header_record *header = (header_record *)file;
  section_record *sections = (section_record *)(header + 1);
  if (bytes < sizeof *header + sizeof *sections) return;
  uint64_t count = header->section_count, room = (bytes - sizeof *header) / sizeof *sections;
  for (uint64_t i = 0; i < count && count <= room; i++) {
    uint64_t end = i + 1 < count ? sections[i + 1].offset : bytes;
    sections[i].hash = hash(file, bytes, sections[i].offset, end);
  }
  header->file_bytes = bytes;
  header->directory_hash = hash(file, bytes, sizeof *header, sections[0].offset);
  header->header_hash = hash(file, bytes, 0, offsetof(header_record, header_hash));
}

static size_t read_every_name(const castiron_program *program) {
  size_t total = strlen(castiron_get_info(program)->target);
  const castiron_method *method;
  const castiron_port *port;
  const castiron_layer *layer;
  for (uint32_t m = 0; (method = castiron_get_method(program, m)); m++) {
    total += strlen(method->name);
    for (uint32_t i = 0; (port = castiron_get_port(program, m, i)); i++) {
      total += strlen(port->name);
      for (uint32_t axis = 0; axis < port->rank; axis++) total += strlen(port->dims[axis].name);
    }
    for (uint32_t i = 0; (layer = castiron_get_layer(program, m, i)); i++) {
      total += strlen(layer->module) + strlen(layer->source) + strlen(layer->operators) +
               strlen(layer->kernel);
    }
  }
  return total;
}

static void report(void) { dprintf(1, "accepted %ld\n", loaded); }

int LLVMFuzzerInitialize(int *argc, char ***argv) {
  (void)argc, (void)argv;
  stdout = stderr = fopen("/dev/null", "w");  // libFuzzer and the sanitizers keep their own
  return atexit(report);
}

size_t LLVMFuzzerMutate(uint8_t *data, size_t bytes, size_t most_bytes);

// Mostly in place, since a file whose bytes have shifted never gets past its directory.
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t most_bytes, unsigned seed) {
  enum { WINDOW = 8 };
  if (seed % 16 == 0 || bytes < WINDOW) return LLVMFuzzerMutate(data, bytes, most_bytes);
  LLVMFuzzerMutate(data + seed / 16 % (bytes - WINDOW + 1), WINDOW, WINDOW);
  return bytes;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
  void *file;
  CHECK(posix_memalign(&file, 64, bytes) == 0);
  seal(memcpy(file, data, bytes), bytes);
  castiron_options options = {.size = sizeof options, .threads = 1};
  castiron_program *program;
  castiron_message message;
  if (castiron_load_memory(file, bytes, &options, &program, &message) == CASTIRON_OK) {
    loaded++;
    volatile size_t read = read_every_name(program);
    (void)read;
    self_test_run(program, 0, castiron_get_info(program)->method_count);
    castiron_free(program);
  } else if (program || !message.text[0]) {
    abort();
  }
  free(file);
  return 0;
}
