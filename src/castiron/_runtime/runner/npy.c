#include "npy.h"

#include <inttypes.h>
#include <string.h>

#include "elements.h"

#define MAGIC "\x93NUMPY"
enum { MAGIC_BYTES = sizeof MAGIC - 1, VERSION_BYTES = 2, ALIGNMENT = 64 };

// The header is a Python dict: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
typedef struct {
  const char *at, *end;
} scanner;

static void skip_spaces(scanner *text) {
  while (text->at < text->end && memchr(" \t\r\n", *text->at, 4)) text->at++;
}

static bool take(scanner *text, const char *word) {
  skip_spaces(text);
  size_t length = strlen(word);
  if ((size_t)(text->end - text->at) < length || memcmp(text->at, word, length) != 0) return false;
  text->at += length;
  return true;
}

static bool take_quote(scanner *text) { return take(text, "'") || take(text, "\""); }

static bool take_number(scanner *text, int64_t *number) {
  skip_spaces(text);
  const char *start = text->at;
  for (*number = 0; text->at < text->end && *text->at >= '0' && *text->at <= '9'; text->at++) {
    if (*number >= INT64_MAX / 10) return false;
    *number = *number * 10 + (*text->at - '0');
  }
  return text->at > start;
}

static bool take_key(scanner *text, const char *name) {
  scanner ahead = *text;
  if (!(take_quote(&ahead) && take(&ahead, name) && take_quote(&ahead) && take(&ahead, ":"))) {
    return false;
  }
  *text = ahead;
  return true;
}

static bool take_type(scanner *text, npy_header *header) {
  if (!take_quote(text)) return false;
  header->big_endian = take(text, ">");
  if (!header->big_endian && !take(text, "<") && !take(text, "|")) take(text, "=");
  if (text->at == text->end || !memchr("fiubcV", *text->at, 6)) return false;
  header->kind = *text->at++;
  int64_t bytes;
  if (!take_number(text, &bytes) || bytes < 1 || bytes > 32) return false;
  header->element_bytes = (uint32_t)bytes;
  return take_quote(text);
}

static bool take_shape(scanner *text, npy_header *header) {
  if (!take(text, "(")) return false;
  for (header->rank = 0; !take(text, ")");) {
    if (header->rank == NPY_MOST_AXES || !take_number(text, &header->shape[header->rank++])) {
      return false;
    }
    take(text, "L");  // as Python 2 wrote it
    if (!take(text, ",")) return take(text, ")");
  }
  return true;
}

static const char *take_dict(scanner *text, npy_header *header) {
  static const char invalid[] = "its header is not valid";
  bool has_type = false, has_order = false, has_shape = false;
  if (!take(text, "{")) return invalid;
  for (; !take(text, "}"); take(text, ",")) {
    if (take_key(text, "descr")) {
      if (!(has_type = take_type(text, header))) return "it does not hold plain numbers";
    } else if (take_key(text, "fortran_order")) {
      header->fortran_order = take(text, "True");
      if (!(has_order = header->fortran_order || take(text, "False"))) return invalid;
    } else if (!(has_shape = take_key(text, "shape") && take_shape(text, header))) {
      return invalid;
    }
  }
  return has_type && has_order && has_shape ? NULL : invalid;
}

bool npy_has_magic(const char *file, uint64_t bytes) {
  return bytes >= MAGIC_BYTES && memcmp(file, MAGIC, MAGIC_BYTES) == 0;
}

const char *npy_parse(npy_header *header, const char *file, uint64_t bytes) {
  static const char truncated[] = "it is truncated within its header";
  if (!npy_has_magic(file, bytes)) return "it is not a .npy file; write one with numpy.save";
  uint64_t start = MAGIC_BYTES + VERSION_BYTES;
  if (bytes < start + sizeof(uint32_t)) return truncated;
  char version = file[MAGIC_BYTES];
  if (version < 1 || version > 3) return "its .npy version is not 1, 2 or 3";
  uint32_t length = 0;
  size_t length_bytes = version == 1 ? sizeof(uint16_t) : sizeof(uint32_t);
  memcpy(&length, file + start, length_bytes);
  start += length_bytes;
  if (length > bytes - start) return truncated;

  *header = (npy_header){.header_bytes = start + length};
  const char *problem = take_dict(&(scanner){file + start, file + start + length}, header);
  if (problem) return problem;
  uint64_t count = element_count(header->shape, header->rank);
  if (count > INT64_MAX / header->element_bytes) return "its shape is too large";
  header->data_bytes = count * header->element_bytes;
  return NULL;
}

// Where an array in Fortran's order keeps the element that is at `index` in C's.
static uint64_t fortran_index(const npy_header *header, uint64_t index) {
  uint64_t place = 0;
  for (uint32_t axis = header->rank; axis-- > 0;) {
    uint64_t size = (uint64_t)header->shape[axis];
    place = place * size + index % size;
    index /= size;
  }
  return place;
}

void npy_copy(char *into, const npy_header *header, const char *file) {
  const char *data = file + header->header_bytes;
  uint32_t width = header->element_bytes;
  for (uint64_t i = 0; i < header->data_bytes / width; i++) {
    const char *from = data + (header->fortran_order ? fortran_index(header, i) : i) * width;
    for (uint32_t b = 0; b < width; b++) *into++ = from[header->big_endian ? width - 1 - b : b];
  }
}

void npy_write_header(FILE *file, char kind, uint32_t element_bytes, const int64_t *shape,
                      uint32_t rank) {
  enum { START = MAGIC_BYTES + VERSION_BYTES + 2, BESIDE_SHAPE = 64, LONGEST_SIZE = 21 };
  uint32_t end = (START + BESIDE_SHAPE + rank * LONGEST_SIZE) / ALIGNMENT * ALIGNMENT + ALIGNMENT;
  int length = (int)end - START;
  fprintf(file, MAGIC "\1%c%c%c", 0, length & 255, length >> 8);
  length -= fprintf(file, "{'descr': '<%c%" PRIu32 "', 'fortran_order': False, 'shape': (", kind,
                    element_bytes);
  for (uint32_t axis = 0; axis < rank; axis++)
    length -= fprintf(file, "%" PRId64 ", ", shape[axis]);
  fprintf(file, "%-*s\n", length - 1, ")}");
}
