// Graphs of kernels. Only their dependencies keep nodes in order, so a missing one shows.
#include <stdlib.h>

#include "driver.h"

typedef struct {
  launch *launch;
  size_t *after, after_count;
} node;

// A graph, an instantiation of one, or one launch of that. Each has its own copy of everything.
typedef struct {
  size_t count;
  node *nodes;
  cuda_node *handles;  // of a graph
  cuda_graph source;   // of an instantiation
  mark last_launch;    // of an instantiation
  uint64_t launches;   // how many came before
} graph;

typedef struct {
  cuda_graph graph;
  size_t index;
} node_place;

static graph *duplicate_nodes(const graph *original) {
  graph *made = zeroed(sizeof *made);
  made->count = original->count;
  made->nodes = zeroed(made->count * sizeof(node));
  for (size_t i = 0; i < made->count; i++) {
    const node *each = &original->nodes[i];
    size_t *after = duplicate(each->after, each->after_count * sizeof *after);
    made->nodes[i] = (node){duplicate_launch(each->launch), after, each->after_count};
  }
  return made;
}

static void free_nodes(graph *graph) {
  for (size_t i = 0; i < graph->count; i++) {
    free(graph->nodes[i].launch);
    free(graph->nodes[i].after);
    if (!graph->handles) continue;
    free(object_of(graph->handles[i], NODE));
    close_handle(graph->handles[i]);
  }
  free(graph->nodes);
  free(graph->handles);
}

static cuda_result check_modules_loaded(const graph *graph) {
  for (size_t i = 0; i < graph->count; i++) {
    if (!object_of(graph->nodes[i].launch->function, FUNCTION)) return INVALID_HANDLE;
  }
  return CUDA_OK;
}

static cuda_result create(cuda_graph *handle, unsigned flags) {
  if (!handle || flags) return INVALID_VALUE;
  *handle = new_handle(GRAPH, zeroed(sizeof(graph)));
  return CUDA_OK;
}

cuda_result cuGraphCreate(cuda_graph *graph, unsigned flags) {
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: create(graph, flags));
}

static cuda_result destroy(const void *handle, handle_kind kind) {
  graph *graph = object_of(handle, kind);
  if (!graph) return INVALID_VALUE;
  free_nodes(graph);
  close_handle(handle);
  free(graph);
  return CUDA_OK;
}

cuda_result cuGraphDestroy(cuda_graph graph) {
  return leave(enter(NEEDS_CONTEXT) ?: destroy(graph, GRAPH));
}

cuda_result cuGraphExecDestroy(cuda_executable executable) {
  return leave(enter(NEEDS_CONTEXT) ?: destroy(executable, EXECUTABLE));
}

// NULL unless the node is in that graph.
static const node_place *place_in(cuda_graph graph, cuda_node node) {
  const node_place *place = object_of(node, NODE);
  return place && place->graph == graph ? place : NULL;
}

static cuda_result check_dependencies(cuda_graph graph, const cuda_node *after, size_t count) {
  for (size_t i = 0; i < count; i++) {
    if (!after || !place_in(graph, after[i])) return INVALID_VALUE;
    for (size_t earlier = 0; earlier < i; earlier++) {
      if (after[earlier] == after[i]) return INVALID_VALUE;
    }
  }
  return CUDA_OK;
}

static cuda_result add(cuda_node *added, cuda_graph handle, const cuda_node *after, size_t count,
                       const cuda_kernel_node *kernel) {
  graph *graph = object_of(handle, GRAPH);
  if (!added || !graph) return INVALID_VALUE;
  node made = {.after_count = count};
  cuda_result result =
      check_dependencies(handle, after, count) ?: prepare_launch(&made.launch, kernel);
  if (result) return result;
  made.after = zeroed(count * sizeof *made.after);
  for (size_t i = 0; i < count; i++) made.after[i] = place_in(handle, after[i])->index;
  node_place place = {handle, graph->count++};
  graph->nodes = resized(graph->nodes, graph->count * sizeof *graph->nodes);
  graph->handles = resized(graph->handles, graph->count * sizeof *graph->handles);
  graph->nodes[place.index] = made;
  *added = graph->handles[place.index] = new_handle(NODE, duplicate(&place, sizeof place));
  return CUDA_OK;
}

cuda_result cuGraphAddKernelNode(cuda_node *node, cuda_graph graph, const cuda_node *after,
                                 size_t after_count, const cuda_kernel_node *kernel) {
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: add(node, graph, after, after_count, kernel));
}

static cuda_result instantiate(cuda_executable *handle, cuda_graph source, bool has_flags) {
  const graph *original = object_of(source, GRAPH);
  if (!handle || !original) return INVALID_VALUE;
  if (has_flags) return NOT_SUPPORTED;
  if (check_modules_loaded(original)) return INVALID_HANDLE;
  graph *made = duplicate_nodes(original);
  made->source = source;
  *handle = new_handle(EXECUTABLE, made);
  emulator_counts.graph_instantiations++;
  return CUDA_OK;
}

cuda_result cuGraphInstantiateWithFlags(cuda_executable *executable, cuda_graph graph,
                                        unsigned long long flags) {
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: instantiate(executable, graph, flags));
}

// The node must still be in the original graph. Launches that are under way do not change.
static cuda_result update(graph *executable, cuda_node node, const cuda_kernel_node *kernel) {
  const node_place *place = executable ? place_in(executable->source, node) : NULL;
  if (!place || place->index >= executable->count) return INVALID_VALUE;
  launch *made;
  cuda_result result = prepare_launch(&made, kernel);
  if (result) return result;
  free(executable->nodes[place->index].launch);
  executable->nodes[place->index].launch = made;
  emulator_counts.node_updates++;
  return CUDA_OK;
}

cuda_result cuGraphExecKernelNodeSetParams(cuda_executable executable, cuda_node node,
                                           const cuda_kernel_node *kernel) {
  return leave(enter(NEEDS_SOUND_CONTEXT)
                   ?: update(object_of(executable, EXECUTABLE), node, kernel));
}

// Runs a node as early as it can run: after those that it depends on, and no others.
static void run_node(graph *graph, size_t index, uint64_t random) {
  node *node = &graph->nodes[index];
  if (!node->launch) return;
  for (size_t i = 0, count = node->after_count; i < count; i++) {
    size_t next = random ? (scramble(random + index) % count + i) % count : count - 1 - i;
    run_node(graph, node->after[next], random);
  }
  if (!has_fault()) run_launch(node->launch);
  free(node->launch);
  node->launch = NULL;
}

// Every other launch goes from the last node backwards, and the rest pick nodes at random.
static void run(void *data, bool is_cancelled) {
  graph *graph = data;
  uint64_t random = graph->launches % 2 ? scramble(next_seed()) : 0;
  for (size_t i = 0; random && i < graph->count; i++) {
    run_node(graph, scramble(random + i) % graph->count, random);
  }
  for (size_t i = graph->count; i--;) run_node(graph, i, random);
  free_nodes(graph);
}

static cuda_result submit(graph *executable, cuda_stream stream) {
  if (!executable) return INVALID_VALUE;
  if (check_stream(stream) || check_modules_loaded(executable)) return INVALID_HANDLE;
  graph *snapshot = duplicate_nodes(executable);
  snapshot->launches = executable->launches++;
  enqueue_wait(stream, executable->last_launch);
  executable->last_launch = enqueue(stream, run, snapshot);
  emulator_counts.graph_launches++;
  return CUDA_OK;
}

cuda_result cuGraphLaunch(cuda_executable executable, cuda_stream stream) {
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: submit(object_of(executable, EXECUTABLE), stream));
}
