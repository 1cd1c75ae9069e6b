#include "self_test.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "elements.h"
#include "job.h"
#include "text.h"

enum { VERSION = 1, MOST_CALLS = 16 };

// ---- The record

typedef struct {
  const char *at;
  uint64_t left;
} cursor;

// Stands for a run of consecutive elements.
typedef struct {
  double sum;      // of the finite floats, each with a random sign
  float scale;     // times the tolerance, how far `sum` may be off
  uint32_t marks;  // a hash of the integers, NaNs and infinities, and of their places
} digest;

typedef struct {
  uint32_t port, digest_count;
  uint32_t spare;  // how many digests may differ, since floats that decide a result may tie
  float tolerance;
} check_header;

static bool invalid(void) { return text_complain("the file's self-test record is not valid"); }

static const char *skip(cursor *record, uint64_t count, uint64_t width) {
  if (count > record->left / width) return NULL;
  record->left -= count * width;
  record->at += count * width;
  return record->at - count * width;
}

static bool take(cursor *record, void *into, uint64_t bytes) {
  const char *from = skip(record, bytes, 1);
  return from && memcpy(into, from, bytes);
}

static uint32_t mix(uint32_t x) {
  for (int round = 0; round < 3; round++) x = (x ^ x >> 16) * 0x9E3779B1 + 1;
  return x ^ x >> 16;
}

// ---- Inputs

// A large input is drawn from a few stored values.
static bool fill_input(runner_job *job, uint32_t index, cursor *record) {
  const castiron_port *port = job_port(job, index);
  castiron_tensor *tensor = &job->call.tensors[index];
  uint64_t stored, width = port->element_bytes;
  if (!take(record, tensor->shape, port->rank * sizeof *tensor->shape) ||
      !job_fits(port, tensor->shape) || !take(record, &stored, sizeof stored)) {
    return invalid();
  }
  uint64_t count = job_count(job, index);
  const char *values = skip(record, stored, width);
  if (!values || (stored == 0 && count > 0)) return invalid();
  if (!job_allocate(job, index)) return false;
  for (uint64_t i = 0; i < count; i++) {
    uint64_t pick = stored == count ? i : mix((uint32_t)i + mix(index)) % stored;
    memcpy((char *)tensor->data + i * width, values + pick * width, width);
  }
  return true;
}

// ---- Results

static digest digest_of(const castiron_port *port, const void *data, uint64_t begin, uint64_t end) {
  digest found = {0};
  for (uint64_t i = begin; i < end; i++) {
    uint32_t noise = mix((uint32_t)i);
    uint64_t mark;
    if (element_type_of(port)->is_float) {
      double value = element_float(port, data, i);
      if (isfinite(value)) {
        found.sum += noise >> 31 ? -value : value;
        continue;
      }
      mark = isnan(value) ? 1 : value > 0 ? 2 : 3;
    } else {
      mark = (uint64_t)element_integer(port, data, i);
    }
    found.marks += mix((uint32_t)mark + mix((uint32_t)(mark >> 32) + noise));
  }
  return found;
}

static bool check_port(const runner_job *job, uint32_t call, cursor *record) {
  check_header check;
  if (!take(record, &check, sizeof check) || check.port >= job->call.tensor_count) return invalid();
  const castiron_port *port = job_port(job, check.port);
  const castiron_tensor *tensor = &job->call.tensors[check.port];
  const char *shape = skip(record, port->rank, sizeof *tensor->shape);
  if (!shape || check.digest_count == 0) return invalid();
  char where[512];
  snprintf(where, sizeof where, "%s FAILED in call %" PRIu32 ": '%s'", job->method->name, call + 1,
           port->name);
  if (memcmp(shape, tensor->shape, port->rank * sizeof *tensor->shape) != 0) {
    return text_complain("%s has shape %s, which is not PyTorch's", where,
                         text_of_shape(tensor->shape, port->rank).text);
  }

  uint64_t count = job_count(job, check.port), misses = 0;
  for (uint64_t i = 0; i < check.digest_count; i++) {
    uint64_t begin = i * count / check.digest_count, end = (i + 1) * count / check.digest_count;
    digest want, got = digest_of(port, tensor->data, begin, end);
    if (!take(record, &want, sizeof want)) return invalid();
    double distance = got.sum > want.sum ? got.sum - want.sum : want.sum - got.sum;
    bool is_close = distance <= (double)check.tolerance * want.scale;
    if ((is_close && got.marks == want.marks) || ++misses <= check.spare) continue;
    char how[96] = "integers, NaNs or infinities differ";
    if (got.marks == want.marks) {
      snprintf(how, sizeof how, "error %.1e, where %.1e is allowed", distance / want.scale,
               (double)check.tolerance);
    }
    return text_complain("%s differs from PyTorch's at elements %" PRIu64 " to %" PRIu64 ": %s",
                         where, begin, end - 1, how);
  }
  return true;
}

static bool run_trial(runner_job *job, cursor *record) {
  for (uint32_t i = 0; i < job->method->input_count; i++) {
    if (!fill_input(job, i, record)) return false;
  }
  uint32_t calls, checks;
  if (!take(record, &calls, sizeof calls) || calls == 0 || calls > MOST_CALLS) return invalid();
  if (!job_bind(job)) return false;
  castiron_reset(job->program);
  uint32_t fewest = UINT32_MAX, results = 0;
  for (uint32_t i = 0; i < job->call.tensor_count; i++) {
    results += i >= job->method->input_count || job_port(job, i)->written;
  }
  for (uint32_t call = 0; call < calls; call++) {
    if (!take(record, &checks, sizeof checks)) return invalid();
    if (!job_run(job)) return false;
    if (checks < fewest) fewest = checks;
    for (uint32_t i = 0; i < checks; i++) {
      if (!check_port(job, call, record)) return false;
    }
  }
  text_print(stdout, "%s passed: its %s code gives PyTorch's answers", job->method->name,
             castiron_get_info(job->program)->target);
  if (fewest < results) {
    text_print(stdout,
               "  Ties leave %" PRIu32 " of its %" PRIu32 " results open, and so unchecked.",
               results - fewest, results);
  }
  return true;
}

static bool test_method(castiron_program *program, uint32_t method, cursor trial) {
  if (trial.left == 0) {
    return text_complain("%s has no self-test: no inputs that the file could hold would serve",
                         castiron_get_method(program, method)->name);
  }
  runner_job job;
  bool passed = job_start(&job, program, method) && run_trial(&job, &trial);
  job_free(&job);
  return passed;
}

bool self_test_run(castiron_program *program, uint32_t first, uint32_t count) {
  cursor record;
  if (!(record.at = castiron_get_attachment(program, "self-test", &record.left))) {
    return text_complain(
        "the file holds no self-test, as it was compiled with verify=False (--no-verify); compile "
        "it again without that");
  }
  uint32_t version;
  if (!take(&record, &version, sizeof version)) return invalid();
  if (version != VERSION) return text_complain("the file's self-test needs a newer castiron-run");
  bool passed = true;
  for (uint32_t method = 0; method < first + count; method++) {
    cursor trial;
    if (!take(&record, &trial.left, sizeof trial.left) ||
        !(trial.at = skip(&record, trial.left, 1))) {
      return invalid();
    }
    if (method >= first) passed &= test_method(program, method, trial);
  }
  return passed;
}
