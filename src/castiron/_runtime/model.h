// What a program and its clones share, and never change: the file and the code for this machine.
#pragma once

#include "call.h"
#include "gpu_model.h"
#include "tables.h"

typedef struct {
  _Atomic uint64_t references;
  iron_file file;
  file_tables tables;
  const build_record *build;
  const routine_record *routines;  // the build's, one for each method
  region code;
  castiron_entry *entry;
  region packed;      // the weights that the build has packed at load
  bool has_released;  // whether the file in memory lacks those that they came from
  gpu_model *gpu;     // NULL unless the build is for one
  castiron_message why_no_gpu;
  // The file's tables as castiron.h presents them, index for index.
  castiron_method *methods;
  castiron_port *ports;
  castiron_dim *dims;
  castiron_layer *layers;
} shared_model;

// Takes over the file's memory, also when it fails.
castiron_status model_create(iron_file file, const castiron_options *options, shared_model **model,
                             castiron_message *message);
void model_retain(shared_model *model);
void model_release(shared_model *model);

// Finds the first build that this machine can run, or says what each one lacks. For a CUDA build,
// it fills `device`. When it succeeds, `message` says why one was passed over, or is empty.
castiron_status model_choose_build(const file_tables *tables, const castiron_options *options,
                                   const build_record **build, gpu_device *device,
                                   castiron_message *message);

static inline const char *model_weights(const shared_model *model) {
  return model->file.data + model->file.sections[model->build->weights_section].offset;
}

static inline const castiron_port *model_ports(const shared_model *model, uint32_t method) {
  return model->ports + model->tables.methods[method].first_port;
}

static inline uint32_t model_port_count(const shared_model *model, uint32_t method) {
  return model->methods[method].input_count + model->methods[method].output_count;
}
