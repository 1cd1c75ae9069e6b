#include "gpu_graphs.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

// A launch's words in `structure`, which the launches that it waits for follow.
enum { KERNEL, MODULE, THREADS, ARGUMENT_COUNT, AFTER_COUNT, STRUCTURE_WORDS };
// Its words in `values`, which its arguments follow.
enum { BLOCKS, SHARED_BYTES, VALUE_WORDS };

enum { MOST_GRAPHS_IN_A_STEP = 16 };

struct gpu_graph {
  gpu_graph *next;
  gpu_batch batch;   // what `executable` now runs
  cuda_graph graph;  // kept, since it owns the nodes
  cuda_executable executable;
  cuda_node nodes[];
};

static castiron_status out_of_memory(castiron_message *message) {
  return fail(message, CASTIRON_NO_MEMORY, "out of memory");
}

// ---- Batches

// Room for `more` words past the end, or NULL.
static int64_t *reserve(word_list *list, size_t more) {
  if (list->count + more > list->capacity) {
    size_t capacity = 2 * list->count + more;
    int64_t *words = realloc(list->words, capacity * sizeof *words);
    if (!words) return NULL;
    list->words = words;
    list->capacity = capacity;
  }
  return list->words + list->count;
}

static bool copy_words(word_list *to, const word_list *from) {
  if (!reserve(to, from->count)) return false;
  memcpy(to->words, from->words, from->count * sizeof *from->words);
  to->count = from->count;
  return true;
}

static bool same_words(const word_list *a, const word_list *b) {
  return a->count == b->count && memcmp(a->words, b->words, a->count * sizeof *a->words) == 0;
}

static castiron_status append(gpu_graphs *graphs, const castiron_launch *launch,
                              castiron_message *message) {
  gpu_batch *batch = &graphs->batch;
  int64_t *structure = reserve(&batch->structure, STRUCTURE_WORDS + (size_t)launch->after_count);
  int64_t *values = reserve(&batch->values, VALUE_WORDS + (size_t)launch->argument_count);
  if (!structure || !values) return out_of_memory(message);
  int64_t after_count = 0;
  for (uint32_t i = 0; i < launch->after_count; i++) {
    if (launch->after[i] >= launch->position) {
      return fail(message, CASTIRON_FAULT, "the compiled code has %s wait for a later launch",
                  launch->kernel);
    }
    // The stream orders the batch after all that came before it.
    if (launch->after[i] < graphs->first_position) continue;
    structure[STRUCTURE_WORDS + after_count++] = launch->after[i] - graphs->first_position;
  }
  structure[KERNEL] = (int64_t)(uintptr_t)launch->kernel;
  structure[MODULE] = launch->module;
  structure[THREADS] = launch->threads;
  structure[ARGUMENT_COUNT] = launch->argument_count;
  structure[AFTER_COUNT] = after_count;
  values[BLOCKS] = launch->blocks;
  values[SHARED_BYTES] = launch->shared_bytes;
  for (uint32_t i = 0; i < launch->argument_count; i++) {
    values[VALUE_WORDS + i] = launch->arguments[i];
  }
  batch->structure.count += STRUCTURE_WORDS + (size_t)after_count;
  batch->values.count += VALUE_WORDS + (size_t)launch->argument_count;
  batch->count++;
  return CASTIRON_OK;
}

// A place in a batch.
typedef struct {
  const int64_t *structure, *values;
} cursor;

static cursor first_launch(const gpu_batch *batch) {
  return (cursor){batch->structure.words, batch->values.words};
}

static cursor next_launch(cursor at) {
  return (cursor){at.structure + STRUCTURE_WORDS + at.structure[AFTER_COUNT],
                  at.values + VALUE_WORDS + at.structure[ARGUMENT_COUNT]};
}

// ---- Nodes

castiron_status gpu_graphs_node(gpu_graphs *graphs, const castiron_launch *launch,
                                cuda_kernel_node *node, castiron_message *message) {
  if (launch->blocks < 1 || launch->blocks > INT32_MAX) {
    return fail(message, CASTIRON_FAULT, "a GPU cannot run the %" PRId64 " blocks of %s",
                launch->blocks, launch->kernel);
  }
  if (launch->argument_count > graphs->address_capacity) {
    void **more = realloc(graphs->addresses, launch->argument_count * sizeof *more);
    if (!more) return out_of_memory(message);
    graphs->addresses = more;
    graphs->address_capacity = launch->argument_count;
  }
  for (uint32_t i = 0; i < launch->argument_count; i++) {
    graphs->addresses[i] = (void *)&launch->arguments[i];
  }
  *node = (cuda_kernel_node){.grid = {(unsigned)launch->blocks, 1, 1},
                             .block = {launch->threads, 1, 1},
                             .shared_bytes = launch->shared_bytes,
                             .arguments = graphs->addresses};
  return gpu_model_kernel(graphs->model, launch->module, launch->kernel, launch->shared_bytes,
                          &node->function, message);
}

static castiron_status node_at(gpu_graphs *graphs, cursor at, cuda_kernel_node *node,
                               castiron_message *message) {
  castiron_launch launch = {.kernel = (const char *)(uintptr_t)at.structure[KERNEL],
                            .arguments = at.values + VALUE_WORDS,
                            .blocks = at.values[BLOCKS],
                            .module = (uint32_t)at.structure[MODULE],
                            .threads = (uint32_t)at.structure[THREADS],
                            .shared_bytes = (uint32_t)at.values[SHARED_BYTES],
                            .argument_count = (uint32_t)at.structure[ARGUMENT_COUNT]};
  return gpu_graphs_node(graphs, &launch, node, message);
}

// Returns how many there are. The driver refuses a dependency that is given twice.
static size_t list_dependencies(const gpu_graph *graph, cursor at, cuda_node *after) {
  size_t count = 0;
  for (int64_t i = 0; i < at.structure[AFTER_COUNT]; i++) {
    cuda_node node = graph->nodes[at.structure[STRUCTURE_WORDS + i]];
    size_t seen = 0;
    while (seen < count && after[seen] != node) seen++;
    if (seen == count) after[count++] = node;
  }
  return count;
}

// ---- Graphs

static void free_graphs(const gpu_device *device, gpu_graph *graph) {
  for (gpu_graph *next; graph; graph = next) {
    next = graph->next;
    if (graph->executable) device->cuGraphExecDestroy(graph->executable);
    if (graph->graph) device->cuGraphDestroy(graph->graph);
    free(graph->batch.structure.words);
    free(graph->batch.values.words);
    free(graph);
  }
}

// `after` has room for a node of each launch.
static castiron_status instantiate(gpu_graphs *graphs, gpu_graph *graph, cuda_node *after,
                                   castiron_message *message) {
  const gpu_device *device = &graphs->model->device;
  TRY(CUDA(device, message, cuGraphCreate, &graph->graph, 0));
  cursor at = first_launch(&graph->batch);
  for (uint32_t i = 0; i < graph->batch.count; i++, at = next_launch(at)) {
    cuda_kernel_node node;
    TRY(node_at(graphs, at, &node, message));
    size_t count = list_dependencies(graph, at, after);
    TRY(CUDA(device, message, cuGraphAddKernelNode, &graph->nodes[i], graph->graph,
             count ? after : NULL, count, &node));
  }
  return CUDA(device, message, cuGraphInstantiateWithFlags, &graph->executable, graph->graph, 0);
}

static castiron_status build(gpu_graphs *graphs, gpu_graph **result, castiron_message *message) {
  const gpu_batch *batch = &graphs->batch;
  gpu_graph *graph = calloc(1, sizeof *graph + batch->count * sizeof *graph->nodes);
  cuda_node *after = calloc(batch->count, sizeof *after);
  castiron_status status;
  if (graph && after && copy_words(&graph->batch.structure, &batch->structure) &&
      copy_words(&graph->batch.values, &batch->values)) {
    graph->batch.count = batch->count;
    status = instantiate(graphs, graph, after, message);
  } else {
    status = out_of_memory(message);
  }
  free(after);
  if (status == CASTIRON_OK) {
    *result = graph;
  } else {
    free_graphs(&graphs->model->device, graph);
  }
  return status;
}

// Launches of the graph that are already queued keep their old values.
static castiron_status update(gpu_graphs *graphs, gpu_graph *graph, castiron_message *message) {
  const gpu_batch *batch = &graphs->batch;
  if (same_words(&graph->batch.values, &batch->values)) return CASTIRON_OK;
  cursor at = first_launch(batch);
  for (uint32_t i = 0; i < batch->count; i++, at = next_launch(at)) {
    int64_t *old = graph->batch.values.words + (at.values - batch->values.words);
    size_t bytes = (size_t)(VALUE_WORDS + at.structure[ARGUMENT_COUNT]) * sizeof *old;
    if (memcmp(old, at.values, bytes) == 0) continue;
    cuda_kernel_node node;
    TRY(node_at(graphs, at, &node, message));
    TRY(CUDA(&graphs->model->device, message, cuGraphExecKernelNodeSetParams, graph->executable,
             graph->nodes[i], &node));
    memcpy(old, at.values, bytes);
  }
  return CASTIRON_OK;
}

// Unlinks the graph that has the batch's structure, or else the oldest if the list is full.
static gpu_graph *take_graph(gpu_graphs *graphs, gpu_graph **link) {
  for (int place = 1; *link; link = &(*link)->next, place++) {
    gpu_graph *graph = *link;
    if (same_words(&graph->batch.structure, &graphs->batch.structure)) {
      *link = graph->next;
      return graph;
    }
    if (place == MOST_GRAPHS_IN_A_STEP) {
      *link = NULL;
      free_graphs(&graphs->model->device, graph);
      break;
    }
  }
  return NULL;
}

static castiron_status run_batch(gpu_graphs *graphs, cuda_stream stream,
                                 castiron_message *message) {
  gpu_graph **list = &graphs->by_step[graphs->first_step], *graph = take_graph(graphs, list);
  if (!graph) TRY(build(graphs, &graph, message));
  graph->next = *list;
  *list = graph;
  TRY(update(graphs, graph, message));
  return CUDA(&graphs->model->device, message, cuGraphLaunch, graph->executable, stream);
}

void gpu_graphs_discard(gpu_graphs *graphs) {
  graphs->batch.count = 0;
  graphs->batch.structure.count = graphs->batch.values.count = 0;
}

castiron_status gpu_graphs_flush(gpu_graphs *graphs, cuda_stream stream,
                                 castiron_message *message) {
  if (graphs->batch.count == 0) return CASTIRON_OK;
  castiron_status status = run_batch(graphs, stream, message);
  gpu_graphs_discard(graphs);
  return status;
}

castiron_status gpu_graphs_record(gpu_graphs *graphs, const castiron_launch *launch, uint64_t step,
                                  cuda_stream stream, castiron_message *message) {
  if (launch->position != (uint64_t)graphs->first_position + graphs->batch.count) {
    TRY(gpu_graphs_flush(graphs, stream, message));
  }
  if (graphs->batch.count == 0) {
    graphs->first_step = step;
    graphs->first_position = launch->position;
  }
  return append(graphs, launch, message);
}

bool gpu_graphs_open(gpu_graphs *graphs, gpu_model *model, uint64_t step_count) {
  *graphs = (gpu_graphs){.model = model, .by_step = calloc(step_count, sizeof *graphs->by_step)};
  if (graphs->by_step) graphs->step_count = step_count;
  return graphs->by_step;
}

void gpu_graphs_close(gpu_graphs *graphs) {
  for (uint64_t step = 0; step < graphs->step_count; step++) {
    free_graphs(&graphs->model->device, graphs->by_step[step]);
  }
  free(graphs->by_step);
  free(graphs->batch.structure.words);
  free(graphs->batch.values.words);
  free(graphs->addresses);
}
