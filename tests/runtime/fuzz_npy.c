// A libFuzzer target: parses a .npy file, and copies its array out if it is all there.
#define _POSIX_C_SOURCE 200809L
#include <stdlib.h>

#include "runner/npy.h"

static long copied;

static void report(void) { dprintf(1, "accepted %ld\n", copied); }

int LLVMFuzzerInitialize(int *argc, char ***argv) {
  (void)argc, (void)argv;
  return atexit(report);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
  npy_header header;
  if (npy_parse(&header, (const char *)data, bytes)) return 0;
  if (header.header_bytes > bytes) abort();
  if (header.data_bytes > bytes - header.header_bytes) return 0;
  char *array = malloc(header.data_bytes);
  npy_copy(array, &header, (const char *)data);
  free(array);
  copied++;
  return 0;
}
