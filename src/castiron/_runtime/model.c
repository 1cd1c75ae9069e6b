#include "model.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "message.h"
#include "packer.h"

#if defined(__linux__) && !defined(__ANDROID__)
enum { NEEDS_PORTABLE_CODE = false };
#else
enum { NEEDS_PORTABLE_CODE = true };
#endif

enum { LONGEST_REMEDY = 104 };

static bool is_foreign(const file_tables *tables, const build_record *build) {
  return strcmp(tables->strings + build->architecture, cpu_architecture()) != 0;
}

static bool suits_this_system(const file_tables *tables, const build_record *build) {
  const convention_record *conventions = tables->conventions;
  return !NEEDS_PORTABLE_CODE ||
         (conventions && conventions[build - tables->builds].flags & CONVENTION_PORTABLE);
}

// Appends to `message` what stands in the way, if anything does.
static castiron_status check_build(const file_tables *tables, const build_record *build,
                                   castiron_message *message) {
  if (is_foreign(tables, build)) {
    const char *architecture = tables->strings + build->architecture;
    message_append(message, " is for %s, not %s", architecture, cpu_architecture());
    return CASTIRON_WRONG_CPU;
  }
  if (build->flags & ~(uint32_t)(BUILD_STRICT_MATH | BUILD_CUDA | BUILD_PACKS)) {
    message_append(message, " needs a newer castiron");
    return CASTIRON_NEWER;
  }
  if (!suits_this_system(tables, build)) {
    message_append(message, " comes from an older castiron, whose code runs only on Linux");
    return CASTIRON_WRONG_CPU;
  }
  castiron_status status = CASTIRON_OK;
  bool is_withheld = false;
  for (uint64_t i = 0; i < build->feature_count; i++) {
    const char *feature = tables_item(tables, build->first_feature + i);
    if (cpu_has(feature)) continue;
    message_append(message, "%s%s", status == CASTIRON_OK ? " needs " : ", ", feature);
    status = CASTIRON_WRONG_CPU;
    is_withheld |= cpu_is_withheld(feature);
  }
  if (is_withheld) {
    message_append(message, " (the system forbids AMX, as Linux does if a signal stack is small)");
  }
  return status;
}

static void append_remedy(const file_tables *tables, castiron_message *message) {
  const char *target = cpu_best_target();
  bool has_native = false, has_foreign_gpu = false;
  for (uint64_t i = 0; i < tables->build_count; i++) {
    const build_record *build = &tables->builds[i];
    has_native |= !is_foreign(tables, build);
    has_foreign_gpu |= is_foreign(tables, build) && build->flags & BUILD_CUDA;
  }
  message_append(message, " compile the model again with --target %s", target);
  // This one target takes the architecture of the machine that compiles.
  if (!has_native && strcmp(target, "generic") == 0) {
    message_append(message, " on an %s machine", cpu_architecture());
  }
  if (has_foreign_gpu) message_append(message, " (or cuda-%s, for a GPU)", cpu_architecture());
}

// `gpu_status` is CASTIRON_OK if no build got as far as needing a GPU.
static castiron_status refuse(const file_tables *tables, castiron_status gpu_status,
                              const castiron_message *gpu_needs, castiron_message *message) {
  bool lacks_gpu = gpu_status != CASTIRON_OK;
  castiron_status status =
      fail(message, lacks_gpu ? gpu_status : CASTIRON_WRONG_CPU,
           "the file has no code that can run on this %s:", lacks_gpu ? "machine" : "CPU");
  for (uint64_t i = 0; i < tables->build_count; i++) {
    message_append(message, " target %s", tables->strings + tables->builds[i].target);
    castiron_status on_host = check_build(tables, &tables->builds[i], message);
    if (on_host == CASTIRON_OK) message_append(message, " %s", gpu_needs->text);
    if (on_host == CASTIRON_NEWER) status = CASTIRON_NEWER;
    message_append(message, ";");
  }
  message_shorten(message, LONGEST_REMEDY);
  if (lacks_gpu) message_append(message, " or");
  append_remedy(tables, message);
  return status;
}

castiron_status model_choose_build(const file_tables *tables, const castiron_options *options,
                                   const build_record **build, gpu_device *device,
                                   castiron_message *message) {
  castiron_status gpu_status = CASTIRON_OK;
  castiron_message gpu_needs = {""};
  for (*build = tables->builds; *build < tables->builds + tables->build_count; ++*build) {
    if (check_build(tables, *build, NULL) != CASTIRON_OK) continue;
    if (!((*build)->flags & BUILD_CUDA)) {
      return fail(message, CASTIRON_OK, "%s%s", gpu_status ? "the GPU code " : "", gpu_needs.text);
    }
    if (gpu_status == CASTIRON_OK) gpu_status = gpu_find(device, options, &gpu_needs);
    if (gpu_status == CASTIRON_OK) return fail(message, CASTIRON_OK, "%s", "");
    // A lack of memory may pass, so it is no reason to run slowly for good.
    if (gpu_status == CASTIRON_NO_MEMORY)
      return fail(message, gpu_status, "the file %s", gpu_needs.text);
  }
  return refuse(tables, gpu_status, &gpu_needs, message);
}

static castiron_status present_tables(shared_model *model, castiron_message *message) {
  const file_tables *t = &model->tables;
  // One more than needed, since calloc may return NULL for none.
  model->methods = calloc(t->method_count + 1, sizeof *model->methods);
  model->ports = calloc(t->port_count + 1, sizeof *model->ports);
  model->dims = calloc(t->dim_count + 1, sizeof *model->dims);
  model->layers = calloc(t->layer_count, sizeof *model->layers);
  if (!model->methods || !model->ports || !model->dims || !model->layers) {
    return fail(message, CASTIRON_NO_MEMORY, "out of memory");
  }
  for (uint64_t i = 0; i < t->method_count; i++) {
    const method_record *method = &t->methods[i];
    model->methods[i] = (castiron_method){.name = t->strings + method->name,
                                          .input_count = method->input_count,
                                          .output_count = method->output_count,
                                          .step_count = model->routines[i].layer_count};
  }
  for (uint64_t i = 0; i < t->port_count; i++) {
    const port_record *port = &t->ports[i];
    model->ports[i] = (castiron_port){.name = t->strings + port->name,
                                      .dims = model->dims + port->first_dim,
                                      .rank = port->rank,
                                      .dtype = port->dtype,
                                      .element_bytes = dtype_bytes(port->dtype),
                                      .written = port->flags & PORT_WRITTEN};
  }
  for (uint64_t i = 0; i < t->dim_count; i++) {
    const dim_record *dim = &t->dims[i];
    model->dims[i] = (castiron_dim){dim->lower, dim->upper, t->strings + dim->name};
  }
  for (uint64_t i = 0; i < t->layer_count; i++) {
    const layer_record *layer = &t->layers[i];
    model->layers[i] = (castiron_layer){.module = t->strings + layer->module,
                                        .source = t->strings + layer->source,
                                        .operators = t->strings + layer->operators,
                                        .kernel = t->strings + layer->kernel,
                                        .flops = layer->flops};
  }
  return CASTIRON_OK;
}

static castiron_status prepare(shared_model *model, const castiron_options *options,
                               castiron_message *message) {
  TRY(tables_find(&model->tables, &model->file, message));
  gpu_device device;
  castiron_status status =
      model_choose_build(&model->tables, options, &model->build, &device, &model->why_no_gpu);
  if (status != CASTIRON_OK) return fail(message, status, "%s", model->why_no_gpu.text);
  if (model->build->flags & BUILD_CUDA) {
    TRY(gpu_model_create(&model->gpu, &device, &model->file, model->build, message));
  }
  model->routines = model->tables.routines + model->build->first_routine;
  const section_record *code = &model->file.sections[model->build->code_section];
  TRY(system_map_code(&model->code, model->file.data + code->offset, code->bytes, message));
  model->entry = (castiron_entry *)(uintptr_t)model->code.start;
  if (model->build->flags & BUILD_PACKS) TRY(packer_run(model, options, message));
  return present_tables(model, message);
}

castiron_status model_create(iron_file file, const castiron_options *options, shared_model **model,
                             castiron_message *message) {
  *model = calloc(1, sizeof **model);
  if (!*model) {
    system_release(file.owned);
    return fail(message, CASTIRON_NO_MEMORY, "out of memory");
  }
  atomic_init(&(*model)->references, 1);
  (*model)->file = file;
  castiron_status status = prepare(*model, options, message);
  if (status != CASTIRON_OK) model_release(*model);
  return status;
}

void model_retain(shared_model *model) { atomic_fetch_add(&model->references, 1); }

void model_release(shared_model *model) {
  if (atomic_fetch_sub(&model->references, 1) > 1) return;
  gpu_model_free(model->gpu);
  system_release(model->code);
  system_release(model->packed);
  system_release(model->file.owned);
  free(model->methods);
  free(model->ports);
  free(model->dims);
  free(model->layers);
  free(model);
}
