// Brings a file into memory from front to back. Other threads read ahead of the caller, which is
// then free to hash.
#pragma once

#include "system.h"

typedef struct file_reading file_reading;

// `threads` counts the caller. Returns NULL when out of memory.
file_reading *reading_start(system_file descriptor, char *into, uint64_t bytes, uint64_t threads);
// Returns once all before `end` is in memory, where it no longer changes.
castiron_status reading_await(file_reading *reading, uint64_t end, castiron_message *message);
// Leaves unread what no thread has begun.
void reading_stop(file_reading *reading);
