// Records launches in a batch, and runs the batch as one CUDA graph that later calls reuse.
#pragma once

#include "call.h"
#include "gpu_model.h"

typedef struct {
  int64_t *words;
  size_t count, capacity;
} word_list;

// Launches, one after another. Batches with equal `structure` can share a graph.
typedef struct {
  word_list structure;  // kernels and dependencies
  word_list values;     // block counts and arguments
  uint32_t count;
} gpu_batch;

typedef struct gpu_graph gpu_graph;

// One that is all zero may be closed.
typedef struct {
  gpu_model *model;
  gpu_graph **by_step;  // for each step, the graphs that begin in it, the latest used first
  uint64_t step_count;
  gpu_batch batch;
  uint64_t first_step;      // of the batch
  uint32_t first_position;  // likewise
  void **addresses;         // of one launch's arguments, as the driver takes them
  size_t address_capacity;
} gpu_graphs;

// Steps are numbered as the file's layers are. Returns false when out of memory.
bool gpu_graphs_open(gpu_graphs *graphs, gpu_model *model, uint64_t step_count);
void gpu_graphs_close(gpu_graphs *graphs);

// First flushes the batch, unless the launch is its next.
castiron_status gpu_graphs_record(gpu_graphs *graphs, const castiron_launch *launch, uint64_t step,
                                  cuda_stream stream, castiron_message *message);
// Starts the batch, if there is one, and empties it.
castiron_status gpu_graphs_flush(gpu_graphs *graphs, cuda_stream stream, castiron_message *message);
void gpu_graphs_discard(gpu_graphs *graphs);

// A launch as the driver takes it. That lasts until the next use of `graphs`.
castiron_status gpu_graphs_node(gpu_graphs *graphs, const castiron_launch *launch,
                                cuda_kernel_node *node, castiron_message *message);
