#include "regions.h"

#include <stdlib.h>
#include <string.h>

#include "message.h"
#include "program.h"

_Static_assert(sizeof(castiron_operand) == sizeof(castiron_call_operand), "they are one layout");

static castiron_status find_delegate(castiron_delegate *found, const char *name,
                                     const castiron_delegate *const *given,
                                     castiron_message *message) {
  for (; given && *given; given++) {
    TRY(read_sized_struct(found, sizeof *found, *given, message));
    if (!found->open || !found->run) {
      return fail(message, CASTIRON_BAD_INPUT, "a delegate needs `open` and `run`");
    }
    if (!found->name || strcmp(found->name, name) == 0) return CASTIRON_OK;
  }
  return fail(message, CASTIRON_NO_DELEGATE,
              "the file needs the delegate '%s'. Load it from Python, or give one of that name in "
              "`castiron_options`",
              name);
}

const char *regions_reason(open_regions *regions) {
  regions->why.text[sizeof regions->why.text - 1] = 0;
  return regions->why.text[0] ? regions->why.text : "the delegate gave no reason";
}

castiron_status regions_open(open_regions *regions, const iron_file *file,
                             const castiron_options *options, const open_regions *original,
                             castiron_message *message) {
  for (uint32_t i = 0; i < file->section_count; i++) {
    const char *name = tables_region(file, i);
    if (!name) continue;
    if (!regions->each) regions->each = calloc(file->section_count, sizeof *regions->each);
    if (!regions->each) return fail(message, CASTIRON_NO_MEMORY, "out of memory");
    open_region *opened = &regions->each[regions->count];
    if (original && !options->delegates) {
      opened->delegate = original->each[regions->count].delegate;
    } else {
      TRY(find_delegate(&opened->delegate, name, options->delegates, message));
    }
    castiron_region stored = {name, name + DELEGATE_NAME_BYTES,
                              file->sections[i].bytes - DELEGATE_NAME_BYTES, options->threads};
    if (opened->delegate.open(opened->delegate.user, &stored, &opened->handle, &regions->why)) {
      return fail(message, CASTIRON_NO_DELEGATE, "the delegate '%s' cannot load its region: %s",
                  name, regions_reason(regions));
    }
    regions->count++;
  }
  return CASTIRON_OK;
}

void regions_close(open_regions *regions) {
  for (uint32_t i = 0; i < regions->count; i++) {
    if (regions->each[i].delegate.close) regions->each[i].delegate.close(regions->each[i].handle);
  }
  free(regions->each);
}

static bool is_empty(const castiron_call_operand *operand) {
  for (uint32_t axis = 0; axis < operand->rank; axis++) {
    if (operand->shape[axis] == 0) return true;
  }
  return false;
}

CASTIRON_CALL int64_t regions_run(void *argument, int64_t number,
                                  const castiron_call_operand *operands, int64_t input_count,
                                  int64_t output_count) {
  castiron_program *program = argument;
  open_regions *regions = &program->regions;
  if (number < 0 || number >= regions->count) return -1;
  int64_t empty = 0;
  while (empty < output_count && is_empty(&operands[input_count + empty])) empty++;
  if (empty == output_count) return 0;

  // The delegate gets the caller's floating-point mode, and the cores that idle workers spin on.
  const open_region *opened = &regions->each[number];
  regions->why.text[0] = 0;
  pool_end_call(program->pool);
  regions->failed = opened->delegate.run(opened->handle, (const castiron_operand *)operands,
                                         (uint32_t)input_count, (uint32_t)output_count,
                                         &regions->why) != CASTIRON_OK;
  pool_begin_call(program->pool);
  return regions->failed;
}
