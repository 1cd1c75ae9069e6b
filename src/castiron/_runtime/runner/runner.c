// castiron-run. It uses nothing of the runtime but castiron.h and the file's header.
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "../format.h"
#include "flags.h"
#include "host.h"
#include "inputs.h"
#include "outputs.h"
#include "self_test.h"
#include "text.h"

enum { FAILED = 1, MISUSED = 2 };

static bool load(const runner_flags *flags, const castiron_options *given,
                 castiron_program **program) {
  castiron_options options = {0};
  if (given) memcpy(&options, given, given->size < sizeof options ? given->size : sizeof options);
  options.size = sizeof options;
  if (flags->cpu_threads > 0) options.threads = (uint64_t)flags->cpu_threads;
  if (flags->mmap) options.map_file = 1;
  if (flags->gpu_device >= 0) options.gpu_device = (uint64_t)flags->gpu_device;
  if (*flags->gpu_driver) options.gpu_driver = flags->gpu_driver;
  castiron_message message;
  if (castiron_load_file(flags->model_path, &options, program, &message) != CASTIRON_OK) {
    return text_complain("%s", message.text);
  }
  const castiron_info *info = castiron_get_info(*program);
  if (info->gpu_device < 0 && flags->gpu_device >= 0) {
    return text_complain("%s: --gpu_device was given, and %s", flags->model_path,
                         *info->why_no_gpu ? info->why_no_gpu : "the file has no GPU code to run");
  }
  if (*info->why_no_gpu) text_print(stderr, "using the CPU, since %s", info->why_no_gpu);
  return true;
}

static bool find_method(const castiron_program *program, const char *name, uint32_t *index) {
  char names[1024] = "";
  const castiron_method *method;
  for (*index = 0; (method = castiron_get_method(program, *index)); ++*index) {
    if (!*name || strcmp(method->name, name) == 0) return true;
    size_t used = strlen(names);
    snprintf(names + used, sizeof names - used, "%s%s", *index ? ", " : "", method->name);
  }
  return text_complain("there is no method '%s'; the program has %s", name, names);
}

static bool execute(runner_job *job, int64_t executions, uint64_t *times) {
  double start = host_milliseconds();
  for (int64_t run = 0; run < executions; run++) {
    if (times) job->call.step_nanoseconds = times + run * job->method->step_count;
    if (!job_run(job)) return false;
  }
  const castiron_info *info = castiron_get_info(job->program);
  double taken = host_milliseconds() - start;
  char place[192];
  if (info->gpu_device < 0) {
    snprintf(place, sizeof place, "%" PRIu32 " thread(s)", info->threads);
  } else {
    snprintf(place, sizeof place, "GPU %" PRId64 " (%s)", info->gpu_device, info->gpu_name);
  }
  text_print(stderr, "%s ran %" PRId64 " time(s) in %.3f ms, as %s code on %s", job->method->name,
             executions, taken, info->target, place);
  return true;
}

static bool start_profile(const runner_job *job, const runner_flags *flags,
                          runner_profile *profile) {
  header_record header;
  FILE *file = host_open(flags->model_path, "rb");
  bool is_read = file && fread(&header, sizeof header, 1, file) == 1;
  if (file) fclose(file);
  if (!is_read) return text_complain("%s: cannot read the file again", flags->model_path);
  profile->file_hash = header.header_hash;
  profile->times =
      calloc((size_t)flags->num_executions, job->method->step_count * sizeof(uint64_t));
  return profile->times || text_complain("out of memory for the profile; lower --num_executions");
}

static bool run(runner_job *job, const runner_flags *flags) {
  if (!outputs_check(job, flags) || !inputs_read(job, flags->inputs) || !job_bind(job))
    return false;
  runner_profile profile = {0};
  if (*flags->profile && !start_profile(job, flags, &profile)) return false;
  bool done =
      execute(job, flags->num_executions, profile.times) && outputs_save(job, flags, &profile);
  free(profile.times);
  if (done) outputs_print(job, flags->print_output);
  return done;
}

static bool use(castiron_program *program, const runner_flags *flags) {
  uint32_t method;
  if (!find_method(program, flags->method_name, &method)) return false;
  if (flags->self_test) {
    uint32_t count = *flags->method_name ? 1 : castiron_get_info(program)->method_count;
    return self_test_run(program, method, count);
  }
  castiron_message message;
  if (castiron_seed(program, (uint64_t)flags->seed, &message))
    return text_complain("%s", message.text);
  runner_job job;
  bool done = job_start(&job, program, method) && run(&job, flags);
  job_free(&job);
  return done;
}

int castiron_runner_main(int argc, char **argv, const castiron_options *options) {
  runner_flags flags;
  if (!flags_parse(&flags, argc, argv)) return MISUSED;
  if (flags.help) return fputs(flags_help, stdout) < 0 ? FAILED : 0;
  host_start();
  castiron_program *program;
  bool done = load(&flags, options, &program) && use(program, &flags);
  castiron_free(program);
  if (fflush(stdout) != 0 || ferror(stdout))
    done = text_complain("cannot print: %s", strerror(errno));
  return done ? 0 : FAILED;
}
