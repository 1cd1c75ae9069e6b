// NumPy's `.npy` format, in versions 1 to 3, for arrays of numbers.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

enum { NPY_MOST_AXES = 64 };  // NumPy's own limit

typedef struct {
  char kind;  // as NumPy's: 'f', 'i', 'u', 'b' and so on
  uint32_t element_bytes, rank;
  bool big_endian, fortran_order;
  int64_t shape[NPY_MOST_AXES];
  uint64_t header_bytes, data_bytes;
} npy_header;

bool npy_has_magic(const char *file, uint64_t bytes);
// Returns NULL, or what is wrong. It does not check that the data follows.
const char *npy_parse(npy_header *header, const char *file, uint64_t bytes);
// Copies the data out in row-major order and little-endian.
void npy_copy(char *into, const npy_header *header, const char *file);

void npy_write_header(FILE *file, char kind, uint32_t element_bytes, const int64_t *shape,
                      uint32_t rank);
