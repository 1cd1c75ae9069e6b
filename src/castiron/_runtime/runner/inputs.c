#include "inputs.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "elements.h"
#include "npy.h"
#include "text.h"

enum { HEADER_ROOM = 1 << 17 };

typedef struct {
  const char *path;
  char *data;
  uint64_t bytes;
  bool is_whole;
} input_file;

// Stops a little past `wanted` bytes, so that a huge or endless file is refused quickly.
static bool read_start(input_file *file, uint64_t wanted) {
  FILE *stream = host_open(file->path, "rb");
  int error = stream ? 0 : errno;
  for (uint64_t room = HEADER_ROOM; !error && !file->is_whole; room *= 2) {
    if (file->bytes > HEADER_ROOM && file->bytes - HEADER_ROOM > wanted) break;
    char *larger = realloc(file->data, room);
    if (larger) {
      file->data = larger;
      file->bytes += fread(larger + file->bytes, 1, room - file->bytes, stream);
      file->is_whole = file->bytes < room;
    }
    if (!larger || ferror(stream)) error = errno;
  }
  if (stream) fclose(stream);
  return !error || text_complain("%s: cannot read the file: %s", file->path, strerror(error));
}

static bool wrong_type(const input_file *file, const castiron_port *port, const npy_header *npy) {
  const char *family = npy->kind == 'f'   ? "float"
                       : npy->kind == 'i' ? "int"
                       : npy->kind == 'u' ? "uint"
                       : npy->kind == 'c' ? "complex"
                                          : "void";
  char got[32] = "bool";
  if (npy->kind != 'b') snprintf(got, sizeof got, "%s%" PRIu32, family, 8 * npy->element_bytes);
  return text_complain("%s: input '%s' needs dtype %s, got %s", file->path, port->name,
                       element_type_of(port)->name, got);
}

static bool take_npy(runner_job *job, uint32_t index, const input_file *file) {
  const castiron_port *port = job_port(job, index);
  npy_header npy;
  const char *problem = npy_parse(&npy, file->data, file->bytes);
  if (problem) return text_complain("%s: %s", file->path, problem);
  bool is_ml_dtype = npy.kind == 'V' && port->dtype == CASTIRON_BFLOAT16;
  if ((npy.kind != element_type_of(port)->numpy_kind && !is_ml_dtype) ||
      npy.element_bytes != port->element_bytes) {
    return wrong_type(file, port, &npy);
  }
  if (npy.rank != port->rank || !job_fits(port, npy.shape)) {
    return text_complain("%s: input '%s' needs shape %s, got %s", file->path, port->name,
                         text_of_bounds(port).text, text_of_shape(npy.shape, npy.rank).text);
  }
  uint64_t present = file->bytes - npy.header_bytes;
  if (present != npy.data_bytes) {
    return text_complain("%s: it %s: its array takes %" PRIu64 " bytes", file->path,
                         present < npy.data_bytes ? "is truncated" : "holds more than one array",
                         npy.data_bytes);
  }
  memcpy(job->call.tensors[index].shape, npy.shape, npy.rank * sizeof *npy.shape);
  if (!job_allocate(job, index)) return false;
  npy_copy(job->call.tensors[index].data, &npy, file->data);
  return true;
}

// A raw file has no shape, so its length can settle only one dynamic dimension.
static bool take_raw(runner_job *job, uint32_t index, const input_file *file) {
  const castiron_port *port = job_port(job, index);
  int64_t *shape = job->call.tensors[index].shape;
  uint64_t count = file->bytes / port->element_bytes;
  uint32_t dynamic = 0, free_axis = 0;
  for (uint32_t axis = 0; axis < port->rank; axis++) {
    if (port->dims[axis].lower != port->dims[axis].upper) dynamic++, free_axis = axis;
  }
  if (dynamic == 1) {
    shape[free_axis] = 1;
    uint64_t others = job_count(job, index);
    shape[free_axis] = others ? (int64_t)(count / others) : port->dims[free_axis].upper;
  }
  if (file->bytes % port->element_bytes || count != job_count(job, index) ||
      !job_fits(port, shape)) {
    return text_complain("%s: input '%s' is %s %s, which %s%" PRIu64 " raw bytes do not fit%s",
                         file->path, port->name, element_type_of(port)->name,
                         text_of_bounds(port).text, file->is_whole ? "" : "at least ", file->bytes,
                         dynamic > 1 ? "; below its upper bounds, give a .npy file" : "");
  }
  if (!job_allocate(job, index)) return false;
  memcpy(job->call.tensors[index].data, file->data, file->bytes);
  return true;
}

// A dynamic size would let almost any file pass for raw values.
static bool has_another_format(const char *path) {
  static const char *const endings[] = {".pt",  ".pth", ".pkl",  ".safetensors", ".gz",
                                        ".zip", ".csv", ".tsv",  ".txt",         ".json",
                                        ".png", ".jpg", ".jpeg", ".bmp",         ".wav"};
  const char *ending = strrchr(path, '.');
  for (size_t i = 0; ending && i < sizeof endings / sizeof *endings; i++) {
    if (strcasecmp(ending, endings[i]) == 0) return true;
  }
  return false;
}

static bool read_input(runner_job *job, uint32_t index, const char *path) {
  if (has_another_format(path)) {
    return text_complain("%s: give a .npy file; if this one holds raw values, name it .bin", path);
  }
  if (text_ends_with(path, ".npz")) {
    return text_complain("%s: give a .npy for each input; unzip takes them out of a .npz", path);
  }
  uint64_t most = job_count(job, index), width = job_port(job, index)->element_bytes;
  input_file file = {.path = path};
  bool taken = read_start(&file, most < UINT64_MAX / width ? most * width : UINT64_MAX);
  if (taken) {
    bool is_npy = text_ends_with(path, ".npy") || npy_has_magic(file.data, file.bytes);
    taken = (is_npy ? take_npy : take_raw)(job, index, &file);
  }
  free(file.data);
  return taken;
}

static bool fill_with_ones(runner_job *job, uint32_t index) {
  if (!job_allocate(job, index)) return false;
  const castiron_port *port = job_port(job, index);
  const castiron_tensor *tensor = &job->call.tensors[index];
  for (uint64_t at = 0; at < tensor->bytes; at += port->element_bytes) {
    memcpy((char *)tensor->data + at, &element_type_of(port)->one, port->element_bytes);
  }
  return true;
}

bool inputs_next_path(const char **list, char path[HOST_PATH_BYTES]) {
  if (!**list) return false;
  size_t length = strcspn(*list, ",");
  snprintf(path, HOST_PATH_BYTES, "%.*s", (int)length, *list);
  *list += length + ((*list)[length] == ',');
  return true;
}

bool inputs_read(runner_job *job, const char *list) {
  char path[HOST_PATH_BYTES];
  uint32_t given = 0, needed = job->method->input_count;
  for (const char *rest = list; inputs_next_path(&rest, path);) given++;
  if (given > 0 && given != needed) {
    return text_complain("%s takes %" PRIu32 " input%s, and --inputs names %" PRIu32 "%s",
                         job->method->name, needed, needed == 1 ? "" : "s", given,
                         given > needed ? "; each comma ends a path" : "");
  }
  for (uint32_t i = 0; i < needed; i++) {
    if (!(inputs_next_path(&list, path) ? read_input(job, i, path) : fill_with_ones(job, i))) {
      return false;
    }
  }
  return true;
}
