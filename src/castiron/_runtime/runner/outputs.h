// Printing and saving what a job gave. Each file is written whole or not at all.
#ifndef CASTIRON_RUNNER_OUTPUTS_H
#define CASTIRON_RUNNER_OUTPUTS_H

#include "flags.h"
#include "job.h"

// Fails before the work is done, if its results could not or should not be written.
bool outputs_check(const runner_job *job, const runner_flags *flags);
// `times` holds each execution's steps, if there is to be a profile.
bool outputs_save(const runner_job *job, const runner_flags *flags, const uint64_t *times);
void outputs_print(const runner_job *job, print_mode mode);

#endif
