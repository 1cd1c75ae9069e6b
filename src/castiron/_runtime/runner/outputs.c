#define _XOPEN_SOURCE 700

#include "outputs.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "elements.h"
#include "inputs.h"
#include "npy.h"
#include "text.h"

// ---- Writing a file whole

typedef struct {
  FILE *stream;
  const char *path;
  char target[PATH_MAX];
  char temporary[PATH_MAX + 32];  // empty for a device, pipe or stream, which is not replaced
} draft;

static bool cannot_write(const char *path) {
  return text_complain("%s: cannot write the file: %s", path, strerror(errno));
}

static bool is_special(const char *path) {
  struct stat facts;
  return stat(path, &facts) == 0 && !S_ISREG(facts.st_mode) && !S_ISDIR(facts.st_mode);
}

static bool is_same_file(const struct stat *a, const struct stat *b) {
  return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

// The descriptor that a link such as /dev/stdout stands for, among a shell's 1 to 9; or -1.
static int redirection(const char *path) {
  struct stat named, open;
  if (lstat(path, &named) != 0 || !S_ISLNK(named.st_mode) || stat(path, &named) != 0) return -1;
  for (int descriptor = 1; descriptor <= 9; descriptor++) {
    if (fstat(descriptor, &open) == 0 && is_same_file(&named, &open) &&
        (fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY) {
      return descriptor;
    }
  }
  return -1;
}

static bool draft_open(draft *file, const char *path) {
  *file = (draft){.path = path};
  int descriptor = redirection(path);
  if (descriptor >= 0) return (file->stream = fdopen(dup(descriptor), "wb")) || cannot_write(path);
  if (is_special(path)) return (file->stream = fopen(path, "wb")) || cannot_write(path);
  struct stat old;
  bool exists = stat(path, &old) == 0;
  if (exists && S_ISDIR(old.st_mode)) return text_complain("%s: it is a directory", path);
  // A symbolic link stays one.
  if (!realpath(path, file->target)) snprintf(file->target, sizeof file->target, "%s", path);
  for (unsigned number = 0; !file->stream; number++) {  // a killed run may have left its draft
    snprintf(file->temporary, sizeof file->temporary, "%s.%u.tmp", file->target, number);
    if (!(file->stream = fopen(file->temporary, "wbx")) && errno != EEXIST)
      return cannot_write(path);
  }
  if (exists) fchmod(fileno(file->stream), old.st_mode & 0777);
  return true;
}

static bool draft_finish(draft *file) {
  bool replaces = file->temporary[0];
  bool written = fflush(file->stream) == 0 && !ferror(file->stream) &&
                 (!replaces ||
                  (fsync(fileno(file->stream)) == 0 && rename(file->temporary, file->target) == 0));
  if (!written) cannot_write(file->path);
  fclose(file->stream);
  if (!written && replaces) unlink(file->temporary);
  return written;
}

// ---- Which files

// Returns false for an input that the method leaves alone.
static bool path_of_port(const runner_job *job, uint32_t port, const char *base, char *path) {
  uint32_t inputs = job->method->input_count;
  if (!*base || (port < inputs && !job_port(job, port)->written)) return false;
  bool is_npy = text_ends_with(base, ".npy");
  snprintf(path, PATH_MAX, "%.*s-%s%" PRIu32 ".%s", (int)strlen(base) - (is_npy ? 4 : 0), base,
           port < inputs ? "input-" : "", port < inputs ? port : port - inputs,
           is_npy ? "npy" : "bin");
  return true;
}

static bool spares(const char *output, const char *input) {
  struct stat a, b;
  return stat(output, &a) != 0 || stat(input, &b) != 0 || !is_same_file(&a, &b) ||
         text_complain("%s: the output would overwrite the input %s", output, input);
}

static bool may_write(const char *path, const runner_flags *flags) {
  if (is_special(path)) return true;
  char input[PATH_MAX];
  for (const char *rest = flags->inputs; inputs_next_path(&rest, input);) {
    if (!spares(path, input)) return false;
  }
  draft file;
  if (!spares(path, flags->model_path) || !draft_open(&file, path)) return false;
  fclose(file.stream);
  if (file.temporary[0]) unlink(file.temporary);
  return true;
}

bool outputs_check(const runner_job *job, const runner_flags *flags) {
  char path[PATH_MAX];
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
  char path[PATH_MAX];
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
