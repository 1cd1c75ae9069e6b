// Runs the steps with which a build packs the file's weights for its kernels.
#pragma once

#include "model.h"

// Makes `model->packed`. Memory that the model owns is given back as the steps finish with it.
castiron_status packer_run(shared_model *model, const castiron_options *options,
                           castiron_message *message);

// Makes the file in memory whole again. Calls may run meanwhile.
void packer_undo(const shared_model *model);
