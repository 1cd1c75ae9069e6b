#include "tables.h"

#include <string.h>

#include "message.h"

// Far beyond any real size, and small enough that sums of sizes cannot overflow.
#define MOST_BYTES (UINT64_C(1) << 48)

uint32_t dtype_bytes(uint32_t dtype) {
  static const uint8_t bytes[] = {
      [CASTIRON_FLOAT32] = 4,  [CASTIRON_FLOAT64] = 8, [CASTIRON_FLOAT16] = 2,
      [CASTIRON_BFLOAT16] = 2, [CASTIRON_INT64] = 8,   [CASTIRON_INT32] = 4,
      [CASTIRON_INT16] = 2,    [CASTIRON_INT8] = 1,    [CASTIRON_UINT8] = 1,
      [CASTIRON_BOOL] = 1,
  };
  return dtype < sizeof bytes ? bytes[dtype] : 0;
}

static bool has_tag(const section_record *section, const char *tag) {
  return memcmp(section->tag, tag, sizeof section->tag) == 0;
}

static bool is_known(const section_record *section) {
  static const char tags[][5] = {"STRS", "LIST", "METH", "PORT", "DIMS", "BILD", "ROUT", "LAYR",
                                 "STAT", "CODE", "WGTS", "DLGT", "PTX ", "CALL", "PACK"};
  for (size_t i = 0; i < sizeof tags / sizeof *tags; i++) {
    if (has_tag(section, tags[i])) return true;
  }
  return false;
}

// NULL unless the file has exactly one such section, which holds whole records.
static const void *find(const iron_file *file, const char *tag, size_t record_bytes,
                        uint64_t *count) {
  const section_record *found = NULL;
  for (uint32_t i = 0; i < file->section_count; i++) {
    if (!has_tag(&file->sections[i], tag)) continue;
    if (found) return NULL;
    found = &file->sections[i];
  }
  if (!found || found->bytes % record_bytes != 0) return NULL;
  *count = found->bytes / record_bytes;
  return file->data + found->offset;
}

const char *tables_region(const iron_file *file, uint32_t section) {
  const section_record *found = &file->sections[section];
  return has_tag(found, "DLGT") ? file->data + found->offset : NULL;
}

static bool regions_are_valid(const iron_file *file) {
  for (uint32_t i = 0; i < file->section_count; i++) {
    const char *name = tables_region(file, i);
    if (!name) continue;
    if (file->sections[i].bytes < DELEGATE_NAME_BYTES || name[DELEGATE_NAME_BYTES - 1])
      return false;
    for (; *name; name++) {
      if (*name <= ' ' || *name > '~') return false;
    }
  }
  return true;
}

const char *tables_attachment(const iron_file *file, const char *name, uint64_t *bytes) {
  size_t name_bytes = strlen(name) + 1;
  for (uint32_t i = 0; i < file->section_count; i++) {
    const section_record *section = &file->sections[i];
    const char *start = file->data + section->offset;
    if (has_tag(section, "ATCH") && section->bytes >= name_bytes &&
        memcmp(start, name, name_bytes) == 0) {
      *bytes = section->bytes - name_bytes;
      return start + name_bytes;
    }
  }
  *bytes = 0;
  return NULL;
}

static bool find_all(file_tables *t, const iron_file *file) {
  uint64_t state_bytes = 0, convention_count = 0;
  t->strings = find(file, "STRS", 1, &t->string_bytes);
  t->items = find(file, "LIST", sizeof *t->items, &t->item_count);
  t->methods = find(file, "METH", sizeof *t->methods, &t->method_count);
  t->ports = find(file, "PORT", sizeof *t->ports, &t->port_count);
  t->dims = find(file, "DIMS", sizeof *t->dims, &t->dim_count);
  t->builds = find(file, "BILD", sizeof *t->builds, &t->build_count);
  t->conventions = find(file, "CALL", sizeof *t->conventions, &convention_count);
  t->routines = find(file, "ROUT", sizeof *t->routines, &t->routine_count);
  t->layers = find(file, "LAYR", sizeof *t->layers, &t->layer_count);
  t->state = find(file, "STAT", 1, &state_bytes);
  t->stored_state_bytes = state_bytes - sizeof *t->state;
  return t->strings && t->items && t->methods && t->ports && t->dims && t->builds && t->routines &&
         t->layers && t->state && state_bytes >= sizeof *t->state &&
         (!t->conventions || convention_count == t->build_count);
}

// In 64 bits, where the sum of a few 32-bit fields cannot overflow.
static bool spans(uint64_t first, uint64_t count, uint64_t total) { return first + count <= total; }

static bool is_string(const file_tables *t, uint32_t offset) { return offset < t->string_bytes; }

static bool is_section(const iron_file *file, uint32_t index, const char *tag) {
  return index < file->section_count && has_tag(&file->sections[index], tag);
}

static bool texts_are_valid(const file_tables *t) {
  if (t->string_bytes == 0 || t->strings[t->string_bytes - 1] != '\0') return false;
  for (const item_record *item = t->items; item < t->items + t->item_count; item++) {
    if (!is_string(t, item->text)) return false;
  }
  for (const layer_record *layer = t->layers; layer < t->layers + t->layer_count; layer++) {
    if (!is_string(t, layer->kernel) || !is_string(t, layer->operators) ||
        !is_string(t, layer->module) || !is_string(t, layer->source)) {
      return false;
    }
  }
  return true;
}

static bool methods_are_valid(const file_tables *t) {
  for (const dim_record *dim = t->dims; dim < t->dims + t->dim_count; dim++) {
    if (!is_string(t, dim->name) || dim->lower < 0 || dim->lower > dim->upper) return false;
  }
  for (const port_record *port = t->ports; port < t->ports + t->port_count; port++) {
    if (!is_string(t, port->name) || !spans(port->first_dim, port->rank, t->dim_count))
      return false;
  }
  for (const method_record *method = t->methods; method < t->methods + t->method_count; method++) {
    uint64_t ports = (uint64_t)method->input_count + method->output_count;
    if (!is_string(t, method->name) || !spans(method->first_port, ports, t->port_count)) {
      return false;
    }
  }
  return t->method_count > 0 && t->port_count <= UINT32_MAX;
}

static bool builds_are_valid(const file_tables *t, const iron_file *file) {
  for (const routine_record *each = t->routines; each < t->routines + t->routine_count; each++) {
    if (each->layer_count == 0 || !spans(each->first_layer, each->layer_count, t->layer_count) ||
        !spans(each->first_fault, each->fault_count, t->item_count) ||
        each->arena_bytes > MOST_BYTES || each->scratch_bytes > MOST_BYTES) {
      return false;
    }
  }
  for (const build_record *build = t->builds; build < t->builds + t->build_count; build++) {
    if (!is_string(t, build->target) || !is_string(t, build->architecture) ||
        !spans(build->first_feature, build->feature_count, t->item_count) ||
        !spans(build->first_routine, t->method_count, t->routine_count) ||
        !is_section(file, build->weights_section, "WGTS") ||
        !is_section(file, build->code_section, "CODE") ||
        file->sections[build->code_section].bytes == 0) {
      return false;
    }
  }
  return t->build_count > 0;
}

const ptx_record *tables_ptx(const iron_file *file, const build_record *build) {
  return (const ptx_record *)(file->data + file->sections[build->code_section + 1].offset);
}

static bool ptx_is_valid(const iron_file *file, const build_record *build) {
  if (!is_section(file, build->code_section + 1, "PTX ")) return false;
  uint64_t bytes = file->sections[build->code_section + 1].bytes;
  if (bytes < sizeof(ptx_record)) return false;
  const ptx_record *header = tables_ptx(file, build);
  const char *module = (const char *)(header + 1), *end = (const char *)header + bytes;
  for (uint32_t i = 0; i < header->module_count; i++) {
    const char *last = memchr(module, 0, (size_t)(end - module));
    if (!last) return false;
    module = last + 1;
  }
  return module == end;
}

const packer_record *tables_packer(const iron_file *file, const build_record *build,
                                   uint64_t *release_count) {
  const section_record *section = &file->sections[build->code_section + 1];
  *release_count = (section->bytes - sizeof(packer_record)) / sizeof(release_record);
  return (const packer_record *)(file->data + section->offset);
}

static bool packer_is_valid(const iron_file *file, const build_record *build) {
  if (!is_section(file, build->code_section + 1, "PACK")) return false;
  uint64_t bytes = file->sections[build->code_section + 1].bytes;
  if (bytes % sizeof(release_record) != sizeof(packer_record)) return false;
  uint64_t count, stored = file->sections[build->weights_section].bytes;
  const packer_record *packer = tables_packer(file, build, &count);
  for (const release_record *each = (const release_record *)(packer + 1); count--; each++) {
    if (each->offset > stored || each->bytes > stored - each->offset) return false;
  }
  return packer->bytes <= MOST_BYTES;
}

castiron_status tables_find(file_tables *t, const iron_file *file, castiron_message *message) {
  for (uint32_t i = 0; i < file->section_count; i++) {
    const section_record *section = &file->sections[i];
    bool known = is_known(section);
    if (known ? section->flags & ~(uint32_t)SECTION_REQUIRED : section->flags & SECTION_REQUIRED) {
      file_newer(message, "this one cannot read its ");
      message_append(message, "%.4s section", section->tag);
      return CASTIRON_NEWER;
    }
  }

  if (!find_all(t, file)) return file_damaged(message, "a table is missing, repeated or cut short");
  if (!texts_are_valid(t)) return file_damaged(message, "its strings are not valid");
  if (!methods_are_valid(t)) return file_damaged(message, "its methods are not valid");
  if (!builds_are_valid(t, file)) return file_damaged(message, "its builds are not valid");
  for (const build_record *build = t->builds; build < t->builds + t->build_count; build++) {
    if ((build->flags & BUILD_CUDA) && !ptx_is_valid(file, build)) {
      return file_damaged(message, "its PTX is not valid");
    }
    if ((build->flags & BUILD_PACKS) && !packer_is_valid(file, build)) {
      return file_damaged(message, "its packing steps are not valid");
    }
  }
  if (!regions_are_valid(file)) return file_damaged(message, "its regions are not valid");
  if (t->stored_state_bytes > t->state->state_bytes || t->state->state_bytes > MOST_BYTES) {
    return file_damaged(message, "its state is not valid");
  }

  for (const port_record *port = t->ports; port < t->ports + t->port_count; port++) {
    if (dtype_bytes(port->dtype) == 0 || port->flags & ~(uint32_t)PORT_WRITTEN) {
      file_newer(message, "this one does not know the type of ");
      message_append(message, "'%s'", t->strings + port->name);
      return CASTIRON_NEWER;
    }
  }
  return CASTIRON_OK;
}
