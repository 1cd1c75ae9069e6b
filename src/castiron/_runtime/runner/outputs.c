#include "outputs.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "elements.h"
#include "host.h"
#include "inputs.h"
#include "npy.h"
#include "text.h"

// ---- Writing a file whole

typedef struct {
  FILE *stream;
  const char *path;
  char target[HOST_PATH_BYTES];
  char
      temporary[HOST_PATH_BYTES + 32];  // empty for a device, pipe or stream, which is not replaced
} draft;

static bool cannot_write(const char *path) {
  const char *reason = errno == EBUSY ? "another program has it open" : strerror(errno);
  return text_complain("%s: cannot write the file: %s", path, reason);
}

static bool draft_open(draft *file, const char *path) {
  *file = (draft){.path = path};
  if ((file->stream = host_open_redirection(path))) return true;
  if (host_is_special(path)) return (file->stream = host_open(path, "wb")) || cannot_write(path);
  if (host_is_directory(path)) return text_complain("%s: it is a directory", path);
  host_follow_links(path, file->target);                // a symbolic link stays one
  for (unsigned number = 0; !file->stream; number++) {  // a killed run may have left its draft
    snprintf(file->temporary, sizeof file->temporary, "%s.%u.tmp", file->target, number);
    if (!(file->stream = host_open(file->temporary, "wbx")) && errno != EEXIST)
      return cannot_write(path);
  }
  host_copy_permissions(path, file->stream);
  return true;
}

static bool draft_finish(draft *file) {
  bool replaces = file->temporary[0];
  bool written =
      fflush(file->stream) == 0 && !ferror(file->stream) && (!replaces || host_sync(file->stream));
  if (!written) cannot_write(file->path);
  fclose(file->stream);
  if (written && replaces)
    written = host_replace(file->temporary, file->target) || cannot_write(file->path);
  if (!written && replaces) host_remove(file->temporary);
  return written;
}

// ---- Which files

// Returns false for an input that the method leaves alone.
static bool path_of_port(const runner_job *job, uint32_t port, const char *base, char *path) {
  uint32_t inputs = job->method->input_count;
  if (!*base || (port < inputs && !job_port(job, port)->written)) return false;
  bool is_npy = text_ends_with(base, ".npy");
  snprintf(path, HOST_PATH_BYTES, "%.*s-%s%" PRIu32 ".%s", (int)strlen(base) - (is_npy ? 4 : 0),
           base, port < inputs ? "input-" : "", port < inputs ? port : port - inputs,
           is_npy ? "npy" : "bin");
  return true;
}

static bool spares(const char *output, const char *input) {
  return !host_is_same_file(output, input) ||
         text_complain("%s: the output would overwrite the input %s", output, input);
}

static bool may_write(const char *path, const runner_flags *flags) {
  if (host_is_special(path)) return true;
  char input[HOST_PATH_BYTES];
  for (const char *rest = flags->inputs; inputs_next_path(&rest, input);) {
    if (!spares(path, input)) return false;
  }
  draft file;
  if (!spares(path, flags->model_path) || !draft_open(&file, path)) return false;
  fclose(file.stream);
  if (file.temporary[0]) host_remove(file.temporary);
  return true;
}

bool outputs_check(const runner_job *job, const runner_flags *flags) {
  char path[HOST_PATH_BYTES];
  for (uint32_t i = 0; i < job->call.tensor_count; i++) {
    if (path_of_port(job, i, flags->output_file, path) && !may_write(path, flags)) return false;
  }
  return !*flags->profile || may_write(flags->profile, flags);
}

// ---- What they hold

static bool save_port(const runner_job *job, uint32_t index, const char *path) {
  const castiron_port *port = job_port(job, index);
  const castiron_tensor *tensor = &job->call.tensors[index];
  draft file;
  if (!draft_open(&file, path)) return false;
  if (text_ends_with(path, ".npy")) {
    npy_write_header(file.stream, element_type_of(port)->numpy_kind, port->element_bytes,
                     tensor->shape, port->rank);
  }
  fwrite(tensor->data, port->element_bytes, job_count(job, index), file.stream);
  return draft_finish(&file);
}

static bool save_profile(const runner_job *job, const runner_flags *flags,
                         const runner_profile *profile) {
  const uint64_t *times = profile->times;
  const castiron_info *info = castiron_get_info(job->program);
  draft file;
  if (!draft_open(&file, flags->profile)) return false;
  fprintf(file.stream, "{\"file\": \"%016" PRIx64 "\", \"method\": ", profile->file_hash);
  text_quote(file.stream, job->method->name);
  fputs(", \"target\": ", file.stream);
  text_quote(file.stream, info->target);
  fprintf(file.stream, ", \"threads\": %" PRIu32 ", \"runs\": [", info->threads);
  for (int64_t run = 0; run < flags->num_executions; run++) {
    fputs(run ? ",\n[" : "\n[", file.stream);
    for (uint32_t step = 0; step < job->method->step_count; step++) {
      fprintf(file.stream, "%s%" PRIu64, step ? ", " : "", *times++);
    }
    fputc(']', file.stream);
  }
  fputs("]}\n", file.stream);
  return draft_finish(&file);
}

bool outputs_save(const runner_job *job, const runner_flags *flags, const runner_profile *profile) {
  char path[HOST_PATH_BYTES];
  for (uint32_t i = 0; i < job->call.tensor_count; i++) {
    if (path_of_port(job, i, flags->output_file, path) && !save_port(job, i, path)) return false;
  }
  return !profile->times || save_profile(job, flags, profile);
}

static void print_values(const castiron_port *port, const void *data, uint64_t count,
                         print_mode mode) {
  enum { EDGE = 100, IN_A_ROW = 10 };
  for (uint64_t i = 0, shown = 0; i < count; i++) {
    if (mode == PRINT_SUMMARY && i == EDGE && count > 2 * EDGE) {
      puts("  ...");
      i = count - EDGE;
    }
    uint64_t column = shown++ % IN_A_ROW;
    fputs(column ? " " : "  ", stdout);
    if (element_type_of(port)->is_float) {
      printf("%.*g", port->dtype == CASTIRON_FLOAT64 ? 17 : 9, element_float(port, data, i));
    } else {
      printf("%" PRId64, element_integer(port, data, i));
    }
    if (column == IN_A_ROW - 1 || i == count - 1) putchar('\n');
  }
}

void outputs_print(const runner_job *job, print_mode mode) {
  uint32_t inputs = job->method->input_count;
  for (uint32_t i = inputs; mode != PRINT_NONE && i < job->call.tensor_count; i++) {
    const castiron_port *port = job_port(job, i);
    const castiron_tensor *tensor = &job->call.tensors[i];
    text_print(stdout, "Output %" PRIu32 " '%s': %s %s", i - inputs, port->name,
               element_type_of(port)->name, text_of_shape(tensor->shape, port->rank).text);
    print_values(port, tensor->data, job_count(job, i), mode);
  }
}
