// The command line. Flags are written as gflags takes them, which executor_runner's users know.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum { PRINT_NONE, PRINT_SUMMARY, PRINT_ALL } print_mode;

// A text that was not given is empty.
typedef struct {
  const char *model_path, *method_name, *inputs, *output_file, *profile, *gpu_driver;
  int64_t num_executions, cpu_threads, gpu_device, seed;
  print_mode print_output;
  bool self_test, mmap, help;
} runner_flags;

extern const char flags_help[];

bool flags_parse(runner_flags *flags, int argc, char **argv);
