// Printing and saving what a job gave. Each file is written whole or not at all.
#pragma once

#include "flags.h"
#include "job.h"

typedef struct {
  uint64_t file_hash;  // from the model's header, so that no other model takes these times
  uint64_t *times;     // each execution's steps, or NULL if there is to be no profile
} runner_profile;

// Fails before the work is done, if its results could not or should not be written.
bool outputs_check(const runner_job *job, const runner_flags *flags);
bool outputs_save(const runner_job *job, const runner_flags *flags, const runner_profile *profile);
void outputs_print(const runner_job *job, print_mode mode);
