// What the Python package needs beyond castiron.h. It ships with that package, so may change.
#include <string.h>

#include "message.h"
#include "program.h"

typedef struct {
  const char *file_data;
  uint64_t file_bytes, build, threads;
} program_facts;

CASTIRON_API void castiron_python_facts(const castiron_program *program, program_facts *facts) {
  const shared_model *model = program->model;
  *facts = (program_facts){model->file.data, model->file.bytes,
                           (uint64_t)(model->build - model->tables.builds), program->info.threads};
}

// Checks a file and maps none of its code. `build` is the one that would run, or -1 with the
// reason in `message`.
CASTIRON_API castiron_status castiron_python_check(const void *data, size_t bytes, int64_t *build,
                                                   castiron_message *message) {
  iron_file file;
  file_tables tables;
  castiron_status status = file_borrow(&file, data, bytes, message);
  if (status == CASTIRON_OK) status = tables_find(&tables, &file, message);
  if (status == CASTIRON_OK) {
    const build_record *chosen;
    bool runs = model_choose_build(&tables, &chosen, message) == CASTIRON_OK;
    *build = runs ? chosen - tables.builds : -1;
  }
  system_release(file.owned);
  return status;
}

// Every float type reads these bytes as NaN.
CASTIRON_API void castiron_python_poison(castiron_program *program) {
  memset(program->context.arena, 0xFF, program->info.arena_bytes);
}
