// The regions of a file that the application's delegates run.
#pragma once

#include "model.h"

typedef struct {
  castiron_delegate delegate;
  void *handle;
} open_region;

typedef struct {
  open_region *each;
  uint32_t count;
  bool failed;  // whether `why` explains the fault of the step that has just run
  castiron_message why;
} open_regions;

// Opens them with the delegates in `options` or, if it has none, with those of `original`, which
// may be NULL. What it has opened must be closed, also when it fails.
castiron_status regions_open(open_regions *regions, const iron_file *file,
                             const castiron_options *options, const open_regions *original,
                             castiron_message *message);
void regions_close(open_regions *regions);
const char *regions_reason(open_regions *regions);

// The context's `run_region`, whose `runtime` is the program.
CASTIRON_CALL int64_t regions_run(void *program, int64_t region,
                                  const castiron_call_operand *operands, int64_t input_count,
                                  int64_t output_count);
