#include "elements.h"

#include <math.h>
#include <string.h>

const element_type *element_type_of(const castiron_port *port) {
  static const element_type types[] = {
      [CASTIRON_FLOAT32] = {"float32", 'f', true, 0x3F800000},
      [CASTIRON_FLOAT64] = {"float64", 'f', true, 0x3FF0000000000000},
      [CASTIRON_FLOAT16] = {"float16", 'f', true, 0x3C00},
      [CASTIRON_BFLOAT16] = {"bfloat16", 'u', true, 0x3F80},
      [CASTIRON_INT64] = {"int64", 'i', false, 1},
      [CASTIRON_INT32] = {"int32", 'i', false, 1},
      [CASTIRON_INT16] = {"int16", 'i', false, 1},
      [CASTIRON_INT8] = {"int8", 'i', false, 1},
      [CASTIRON_UINT8] = {"uint8", 'u', false, 1},
      [CASTIRON_BOOL] = {"bool", 'b', false, 1},
  };
  return &types[port->dtype];
}

static double from_float16(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent == 31  ? (double)(fraction ? NAN : INFINITY)
                : exponent == 0 ? fraction * 0x1p-24
                                : (1024 + fraction) * 0x1p-25 * (1 << exponent);
  return bits >> 15 ? -size : size;
}

static double from_bfloat16(uint16_t bits) {
  uint32_t wide = (uint32_t)bits << 16;
  float value;
  memcpy(&value, &wide, sizeof value);
  return value;
}

double element_float(const castiron_port *port, const void *data, uint64_t index) {
  if (port->dtype == CASTIRON_FLOAT32) return ((const float *)data)[index];
  if (port->dtype == CASTIRON_FLOAT64) return ((const double *)data)[index];
  uint16_t bits = ((const uint16_t *)data)[index];
  return port->dtype == CASTIRON_FLOAT16 ? from_float16(bits) : from_bfloat16(bits);
}

int64_t element_integer(const castiron_port *port, const void *data, uint64_t index) {
  if (port->dtype == CASTIRON_INT64) return ((const int64_t *)data)[index];
  if (port->dtype == CASTIRON_INT32) return ((const int32_t *)data)[index];
  if (port->dtype == CASTIRON_INT16) return ((const int16_t *)data)[index];
  if (port->dtype == CASTIRON_INT8) return ((const int8_t *)data)[index];
  return ((const uint8_t *)data)[index];
}

uint64_t element_count(const int64_t *shape, uint32_t rank) {
  uint64_t count = 1;
  for (uint32_t axis = 0; axis < rank; axis++) {
    if (__builtin_mul_overflow(count, (uint64_t)shape[axis], &count)) count = UINT64_MAX;
  }
  return count;
}
