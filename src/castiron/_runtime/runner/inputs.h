// Filling a job's inputs from files.
#pragma once

#include "host.h"
#include "job.h"

// `list` holds paths between commas. If it is empty, every element is one.
bool inputs_read(runner_job *job, const char *list);

// Moves the first path of `*list` to `path`. Returns false if there are no more.
bool inputs_next_path(const char **list, char path[HOST_PATH_BYTES]);
