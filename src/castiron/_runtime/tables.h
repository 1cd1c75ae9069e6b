// The tables of a file. Once they are found, every index and string in them is safe to follow.
#pragma once

#include "file.h"

typedef struct {
  const char *strings;
  const item_record *items;
  const method_record *methods;
  const port_record *ports;
  const dim_record *dims;
  const build_record *builds;
  const convention_record *conventions;  // may be NULL
  const routine_record *routines;
  const layer_record *layers;
  const state_record *state;
  uint64_t string_bytes, item_count, method_count, port_count, dim_count, build_count,
      routine_count, layer_count;
  uint64_t stored_state_bytes;  // what follows `state`
} file_tables;

castiron_status tables_find(file_tables *tables, const iron_file *file, castiron_message *message);

// NULL if there is none by that name.
const char *tables_attachment(const iron_file *file, const char *name, uint64_t *bytes);

// The delegate's name, which its payload follows, if that section is a region; or else NULL.
const char *tables_region(const iron_file *file, uint32_t section);

// Of a CUDA build.
const ptx_record *tables_ptx(const iron_file *file, const build_record *build);

// Of a build that packs. Its releases follow it.
const packer_record *tables_packer(const iron_file *file, const build_record *build,
                                   uint64_t *release_count);

// UINT64_MAX if it overflows.
static inline uint64_t port_bytes(const castiron_port *port, const int64_t *shape) {
  uint64_t bytes = port->element_bytes;
  for (uint32_t axis = 0; axis < port->rank; axis++) {
    if (__builtin_mul_overflow(bytes, (uint64_t)shape[axis], &bytes)) bytes = UINT64_MAX;
  }
  return bytes;
}

// Zero for a type that this runtime does not know.
uint32_t dtype_bytes(uint32_t dtype);

static inline const char *tables_item(const file_tables *tables, uint64_t index) {
  return tables->strings + tables->items[index].text;
}
