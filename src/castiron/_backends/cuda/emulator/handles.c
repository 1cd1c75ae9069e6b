// Opaque handles, and the small records behind them.
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { SPACING = 256 };  // keeps clear of the small numbers that name default streams

static struct entry {
  handle_kind kind;
  void *object;
} *entries;
static size_t count, room;

void *new_handle(handle_kind kind, void *object) {
  if (count == room) entries = resized(entries, (room = 2 * room + 64) * sizeof *entries);
  entries[count++] = (struct entry){kind, object};
  emulator_counts.handles++;
  return (void *)(count * SPACING);
}

void *object_of(const void *handle, handle_kind kind) {
  size_t index = (uintptr_t)handle / SPACING - 1;
  bool is_live = (uintptr_t)handle % SPACING == 0 && index < count && entries[index].kind == kind;
  return is_live ? entries[index].object : NULL;
}

void close_handle(const void *handle) {
  entries[(uintptr_t)handle / SPACING - 1] = (struct entry){0};
  emulator_counts.handles--;
}

void *resized(void *record, size_t bytes) {
  record = realloc(record, bytes + !bytes);
  if (!record) abort();
  return record;
}

void *zeroed(size_t bytes) { return memset(resized(NULL, bytes), 0, bytes); }

void *duplicate(const void *record, size_t bytes) {
  return memcpy(resized(NULL, bytes), record, bytes);
}
