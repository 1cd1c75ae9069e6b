#include "reading.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "message.h"

enum { BLOCK = 2 << 20 };  // a huge page, so that no two threads have the same one cleared
enum { BLOCKS_FOR_A_HELPER = 4 };
enum { MOST_HELPERS = 7 };  // with more, the caller's hashing could not keep up
enum { UNREAD, READ, FAILED };

struct file_reading {
  system_file descriptor;
  char *into;
  uint64_t bytes, block_count;
  uint64_t awaited;  // the blocks that the caller has seen arrive
  _Atomic uint64_t claimed;
  uint32_t helper_count;
  system_thread helpers[MOST_HELPERS];
  _Atomic uint32_t blocks[];
};

static castiron_status read_block(const file_reading *reading, uint64_t block,
                                  castiron_message *message) {
  uint64_t begin = block * BLOCK, left = reading->bytes - begin;
  return system_read(reading->descriptor, reading->into + begin, begin, left < BLOCK ? left : BLOCK,
                     message);
}

// Returns false if every block has been claimed.
static bool read_another(file_reading *reading) {
  uint64_t block = atomic_fetch_add(&reading->claimed, 1);
  if (block >= reading->block_count) return false;
  bool failed = read_block(reading, block, NULL) != CASTIRON_OK;
  atomic_store(&reading->blocks[block], failed ? FAILED : READ);
  system_wake_all(&reading->blocks[block]);
  return true;
}

static void help(void *reading) {
  while (read_another(reading)) {
  }
}

file_reading *reading_start(system_file descriptor, char *into, uint64_t bytes, uint64_t threads) {
  uint64_t block_count = (bytes + BLOCK - 1) / BLOCK;
  file_reading *reading = calloc(1, sizeof *reading + block_count * sizeof *reading->blocks);
  if (!reading) return NULL;
  reading->descriptor = descriptor;
  reading->into = into;
  reading->bytes = bytes;
  reading->block_count = block_count;
  for (uint64_t n = 1; n < threads && n <= MOST_HELPERS; n++) {
    if (n * BLOCKS_FOR_A_HELPER > block_count) break;
    if (!system_start_thread(&reading->helpers[n - 1], help, reading)) break;
    reading->helper_count++;
  }
  return reading;
}

castiron_status reading_await(file_reading *reading, uint64_t end, castiron_message *message) {
  for (; reading->awaited * BLOCK < end; reading->awaited++) {
    _Atomic uint32_t *block = &reading->blocks[reading->awaited];
    while (atomic_load(block) == UNREAD) {
      if (!read_another(reading)) system_sleep(block, UNREAD);
    }
    // A second try gives the reason.
    if (atomic_load(block) == FAILED) TRY(read_block(reading, reading->awaited, message));
  }
  return CASTIRON_OK;
}

void reading_stop(file_reading *reading) {
  atomic_store(&reading->claimed, reading->block_count);
  for (uint32_t i = 0; i < reading->helper_count; i++) system_join_thread(&reading->helpers[i]);
  free(reading);
}
