// A file's bytes in memory, with its header, directory and checksums checked.
#pragma once

#include "format.h"
#include "system.h"

typedef struct {
  const char *data;
  uint64_t bytes;
  const section_record *sections;
  uint32_t section_count;
  region owned;        // empty if `data` is borrowed; the caller releases it, after a failure too
  bool is_expendable;  // `data` starts private pages, which a packer may give back
} iron_file;

// Of `options`, it reads the threads, the application's pool and `map_file`.
castiron_status file_read(iron_file *file, const char *path, const castiron_options *options,
                          castiron_message *message);
castiron_status file_borrow(iron_file *file, const void *data, uint64_t bytes,
                            castiron_message *message);

// `part` completes "the file is damaged: ".
castiron_status file_damaged(castiron_message *message, const char *part);
// `what` completes "the file needs a newer castiron: ".
castiron_status file_newer(castiron_message *message, const char *what);
