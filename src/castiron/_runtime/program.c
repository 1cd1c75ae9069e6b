// Making and freeing programs.
#include "program.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "gpu_call.h"
#include "message.h"

enum { SCRATCH_ALIGNMENT = 128 };  // so that no two workers share a pair of cache lines

castiron_status read_sized_struct(void *ours, size_t our_size, const void *theirs,
                                  castiron_message *message) {
  enum { LARGEST_STRUCT = 4096 };
  uint64_t their_size = *(const uint64_t *)theirs;
  if (their_size < sizeof their_size || their_size > LARGEST_STRUCT) {
    return fail(message, CASTIRON_BAD_INPUT, "a struct's `size` field must be set to its sizeof");
  }
  for (uint64_t i = our_size; i < their_size; i++) {
    if (((const char *)theirs)[i] != 0) {
      return fail(message, CASTIRON_NEWER, "an option that was set needs a newer castiron library");
    }
  }
  memset(ours, 0, our_size);
  memcpy(ours, theirs, their_size < our_size ? their_size : our_size);
  return CASTIRON_OK;
}

static uint64_t most(uint64_t a, uint64_t b) { return a > b ? a : b; }

static uint64_t aligned(uint64_t bytes) {
  return (bytes + SCRATCH_ALIGNMENT - 1) / SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT;
}

// Methods take turns, so a program needs only what the greediest of them does.
typedef struct {
  uint64_t arena_bytes, scratch_bytes, ports, sizes;
} needs;

static needs measure(const shared_model *model) {
  needs all = {.ports = 1, .sizes = 1};
  for (uint32_t method = 0; method < model->tables.method_count; method++) {
    const routine_record *routine = &model->routines[method];
    uint32_t ports = model_port_count(model, method);
    uint64_t sizes = routine->size_slots;
    for (uint32_t i = 0; i < ports; i++) sizes += model_ports(model, method)[i].rank;
    all = (needs){most(all.arena_bytes, aligned(routine->arena_bytes)),
                  most(all.scratch_bytes, aligned(routine->scratch_bytes)), most(all.ports, ports),
                  most(all.sizes, sizes)};
  }
  return all;
}

static void copy_stored_state(castiron_program *program) {
  const file_tables *tables = &program->model->tables;
  memcpy(program->state.start, tables->state + 1, tables->stored_state_bytes);
}

static castiron_status read_options(castiron_options *options, const castiron_options *given,
                                    castiron_message *message) {
  *options = (castiron_options){0};
  if (given) TRY(read_sized_struct(options, sizeof *options, given, message));
  if (options->threads > CASTIRON_MAX_THREADS) {
    return fail(message, CASTIRON_BAD_INPUT, "threads must be at most %d, got %" PRIu64,
                CASTIRON_MAX_THREADS, options->threads);
  }
  if (options->map_file > 1) return fail(message, CASTIRON_BAD_INPUT, "map_file must be 0 or 1");
  if (options->threads == 0) options->threads = system_usable_cores("");
  if (options->threads > CASTIRON_MAX_THREADS) options->threads = CASTIRON_MAX_THREADS;
  return CASTIRON_OK;
}

static void place_arena(castiron_program *program, char *arena) {
  needs need = measure(program->model);
  program->context.arena = arena;
  program->context.scratch = arena + need.arena_bytes;
  pool_set_context(program->pool, &program->context, need.scratch_bytes);
}

void append_dynamic_dims(castiron_message *message, const shared_model *model, uint32_t method,
                         const int64_t *sizes) {
  const castiron_port *port = model_ports(model, method);
  for (uint32_t i = 0, slot = 0; i < model->methods[method].input_count; i++, port++) {
    for (uint32_t axis = 0; axis < port->rank; axis++, slot++) {
      const castiron_dim *dim = &port->dims[axis];
      if (dim->lower == dim->upper) continue;
      message_append(message, "; dimension %" PRIu32 " of input '%s'", axis, port->name);
      if (dim->name[0]) message_append(message, " (%s)", dim->name);
      message_append(message, " is %s%" PRId64, sizes ? "" : "up to ",
                     sizes ? sizes[slot] : dim->upper);
    }
  }
}

static uint32_t greediest_method(const shared_model *model) {
  uint32_t largest = 0;
  for (uint32_t method = 0; method < model->tables.method_count; method++) {
    if (model->routines[method].arena_bytes > model->routines[largest].arena_bytes)
      largest = method;
  }
  return largest;
}

// Offsets are planned for the upper bounds, so smaller sizes leave most of the arena unwritten.
static castiron_status make_arena(castiron_program *program, castiron_message *message) {
  const shared_model *model = program->model;
  uint64_t bytes = program->info.arena_bytes;
  uint32_t largest = greediest_method(model);
  if (model->routines[largest].size_slots == 0) {
    return system_allocate(&program->workspace, bytes, "the arena", message);
  }
  castiron_status status = system_reserve(&program->workspace, bytes, bytes, "the arena", message);
  if (status != CASTIRON_OK) {
    append_dynamic_dims(message, model, largest, NULL);
    message_append(message,
                   ". Compile with lower bounds, or allow the process more virtual memory");
  }
  return status;
}

static castiron_status make_cpu_memory(castiron_program *program, castiron_message *message) {
  const file_tables *tables = &program->model->tables;
  TRY(make_arena(program, message));
  TRY(system_reserve(&program->state, tables->state->state_bytes, tables->stored_state_bytes,
                     "the state", message));
  copy_stored_state(program);
  return CASTIRON_OK;
}

// A GPU's memory is taken at once, whatever part of it a call will write.
static castiron_status make_gpu_memory(castiron_program *program, castiron_message *message) {
  const shared_model *model = program->model;
  needs need = measure(model);
  TRY(system_reserve(&program->workspace, need.scratch_bytes, 0, "the scratch", message));
  TRY(gpu_program_create(&program->gpu, model->gpu, &model->tables, need.ports, message));
  castiron_status status = gpu_program_make_arena(program->gpu, need.arena_bytes, message);
  uint32_t largest = greediest_method(model);
  if (status == CASTIRON_NO_MEMORY && model->routines[largest].size_slots > 0) {
    message_append(message, ", or compile with lower bounds");
    append_dynamic_dims(message, model, largest, NULL);
  }
  return status;
}

static castiron_status equip(castiron_program *program, castiron_options options,
                             castiron_message *message) {
  const shared_model *model = program->model;
  if (model->gpu) options.threads = 1;
  needs need = measure(model);
  program->info = (castiron_info){
      .target = model->tables.strings + model->build->target,
      .arena_bytes = need.arena_bytes + options.threads * need.scratch_bytes,
      .threads = (uint32_t)options.threads,
      .method_count = (uint32_t)model->tables.method_count,
      .gpu_device = model->gpu ? model->gpu->device.ordinal : -1,
      .gpu_name = model->gpu ? model->gpu->device.name : "",
      .why_no_gpu = model->why_no_gpu.text,
  };
  TRY(model->gpu ? make_gpu_memory(program, message) : make_cpu_memory(program, message));
  program->ports = calloc(need.ports, sizeof *program->ports);
  program->sizes = calloc(need.sizes, sizeof *program->sizes);
  program->bound_sizes = calloc(need.sizes, sizeof *program->bound_sizes);
  program->pool = pool_create(&options, model->entry, !(model->build->flags & BUILD_STRICT_MATH));
  if (!program->ports || !program->sizes || !program->bound_sizes || !program->pool) {
    return fail(message, CASTIRON_NO_MEMORY, "out of memory");
  }
  program->context = (castiron_context){
      .size = sizeof(castiron_context),
      .ports = program->ports,
      .weights = model_weights(model),
      .state = program->state.start,
      .sizes = program->sizes,
      .next_step = &program->next_step,
      .previous_task = -1,
      .run_region = regions_run,
      .runtime = program,
      .working_bytes = &program->working_bytes,
      .packed = model->packed.start,
  };
  if (program->gpu) {
    gpu_call_fill_context(program->gpu, &program->context);
    program->context.scratch = program->workspace.start;
    pool_set_context(program->pool, &program->context, 0);
  } else {
    place_arena(program, program->workspace.start);
  }
  return CASTIRON_OK;
}

// Takes over one reference to `model`, also when it fails.
static castiron_status create(shared_model *model, const castiron_options *options,
                              const open_regions *original, castiron_program **result,
                              castiron_message *message) {
  castiron_program *program = calloc(1, sizeof *program);
  if (!program) {
    model_release(model);
    return fail(message, CASTIRON_NO_MEMORY, "out of memory");
  }
  program->model = model;
  castiron_status status = equip(program, *options, message);
  if (status == CASTIRON_OK) {
    status = regions_open(&program->regions, &model->file, options, original, message);
  }
  if (status == CASTIRON_OK) {
    *result = program;
  } else {
    castiron_free(program);
  }
  return status;
}

// `status` is that of reading `file`.
static castiron_status load(castiron_status status, iron_file file, const castiron_options *options,
                            castiron_program **program, castiron_message *message) {
  if (status != CASTIRON_OK) {
    system_release(file.owned);
    return status;
  }
  shared_model *model;
  TRY(model_create(file, options, &model, message));
  return create(model, options, NULL, program, message);
}

static castiron_status null_argument(castiron_message *message, const char *function) {
  return fail(message, CASTIRON_BAD_INPUT, "%s got a null pointer", function);
}

castiron_status castiron_load_file(const char *path, const castiron_options *given,
                                   castiron_program **program, castiron_message *message) {
  if (program) *program = NULL;
  if (!path || !program) return null_argument(message, __func__);
  castiron_options options;
  TRY(read_options(&options, given, message));
  iron_file file;
  castiron_status status = file_read(&file, path, &options, message);
  status = load(status, file, &options, program, message);
  if (status != CASTIRON_OK) message_name_file(message, path);
  return status;
}

castiron_status load_borrowed(const void *data, size_t bytes, bool is_expendable,
                              const castiron_options *given, castiron_program **program,
                              castiron_message *message) {
  castiron_options options;
  TRY(read_options(&options, given, message));
  iron_file file;
  castiron_status status = file_borrow(&file, data, bytes, message);
  file.is_expendable = is_expendable;
  return load(status, file, &options, program, message);
}

castiron_status castiron_load_memory(const void *data, size_t bytes, const castiron_options *given,
                                     castiron_program **program, castiron_message *message) {
  if (program) *program = NULL;
  if (!data || !program) return null_argument(message, __func__);
  return load_borrowed(data, bytes, false, given, program, message);
}

castiron_status castiron_clone(const castiron_program *program, const castiron_options *given,
                               castiron_program **clone, castiron_message *message) {
  if (clone) *clone = NULL;
  if (!program || !clone) return null_argument(message, __func__);
  castiron_options options;
  TRY(read_options(&options, given, message));
  model_retain(program->model);
  return create(program->model, &options, &program->regions, clone, message);
}

castiron_status castiron_set_arena(castiron_program *program, void *arena, uint64_t bytes,
                                   castiron_message *message) {
  if (!program || !arena) return null_argument(message, __func__);
  if (program->gpu) {
    return fail(message, CASTIRON_BAD_INPUT, "a program on a GPU keeps its own arena there");
  }
  if (bytes < program->info.arena_bytes) {
    return fail(message, CASTIRON_BAD_INPUT, "the arena needs %" PRIu64 " bytes, got %" PRIu64,
                program->info.arena_bytes, bytes);
  }
  if ((uintptr_t)arena % SECTION_ALIGNMENT != 0) {
    return fail(message, CASTIRON_BAD_INPUT, "the arena must be aligned to 64 bytes");
  }
  system_release(program->workspace);
  program->workspace = (region){0};
  place_arena(program, arena);
  return CASTIRON_OK;
}

void castiron_free(castiron_program *program) {
  if (!program) return;
  regions_close(&program->regions);
  pool_free(program->pool);
  gpu_program_free(program->gpu);
  system_release(program->workspace);
  system_release(program->state);
  free(program->ports);
  free(program->sizes);
  free(program->bound_sizes);
  model_release(program->model);
  free(program);
}

void castiron_reset(castiron_program *program) {
  if (!program) return;
  if (program->gpu) {
    gpu_program_reset(program->gpu);
    return;
  }
  const file_tables *tables = &program->model->tables;
  copy_stored_state(program);
  system_zero(program->state, tables->stored_state_bytes,
              tables->state->state_bytes - tables->stored_state_bytes);
}

castiron_status castiron_seed(castiron_program *program, uint64_t seed, castiron_message *message) {
  if (!program) return null_argument(message, __func__);
  const uint64_t stream[] = {seed, 0};  // the seed, and the calls so far
  uint64_t bytes, offset, state_bytes = program->model->tables.state->state_bytes;
  const void *stored = castiron_get_attachment(program, "seed-offset", &bytes);
  if (!stored) return CASTIRON_OK;
  if (bytes == sizeof offset) memcpy(&offset, stored, sizeof offset);
  if (bytes != sizeof offset || offset > state_bytes || state_bytes - offset < sizeof stream) {
    return file_damaged(message, "its seed lies outside its state");
  }
  if (program->gpu)
    return gpu_call_write_state(program->gpu, offset, stream, sizeof stream, message);
  memcpy(program->state.start + offset, stream, sizeof stream);
  return CASTIRON_OK;
}
