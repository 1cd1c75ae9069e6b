// Single elements of each castiron_dtype.
#pragma once

#include <stdbool.h>

#include "castiron.h"

typedef struct {
  const char *name;
  char numpy_kind;  // NumPy has no bfloat16, so that travels as unsigned bits
  bool is_float;
  uint64_t one;  // its bits
} element_type;

const element_type *element_type_of(const castiron_port *port);
double element_float(const castiron_port *port, const void *data, uint64_t index);
int64_t element_integer(const castiron_port *port, const void *data, uint64_t index);

// UINT64_MAX if it overflows.
uint64_t element_count(const int64_t *shape, uint32_t rank);
