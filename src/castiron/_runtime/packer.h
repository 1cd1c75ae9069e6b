// Runs the steps with which a build packs the file's weights for its kernels.
#pragma once

#include "model.h"

// Whether an expendable file loses, in memory, the weights that its build needs no more.
extern bool packer_releases;

// Makes `model->packed`.
castiron_status packer_run(shared_model *model, const castiron_options *options,
                           castiron_message *message);
