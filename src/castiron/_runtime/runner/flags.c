#include "flags.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "text.h"

const char flags_help[] =
    "Runs a .iron file.\n\n"
    "  --model_path FILE     default: model.iron\n"
    "  --method_name NAME    default: the first\n"
    "  --inputs A,B          a .npy or raw file for each input; default: all ones\n"
    "  --output_file BASE    writes BASE-0.bin and so on; BASE.npy writes BASE-0.npy\n"
    "  --num_executions N    default: 1\n"
    "  --seed N              for the model's random draws; default: 0\n"
    "  --cpu_threads N       default: -1, the big cores that may be used\n"
    "  --gpu_device N        the GPU that must be used; default: the first, or else the CPU\n"
    "  --gpu_driver FILE     default: libcuda.so.1, or nvcuda.dll on Windows\n"
    "  --print_output MODE   none, summary (the default) or all\n"
    "  --profile FILE        writes each step's time, for `castiron profile --times FILE`\n"
    "  --mmap                maps the file instead of reading it\n"
    "  --self-test           checks the file against its record of PyTorch's answers\n";

// After its one or two dashes, `word` is `name`, with `-` for any `_`, up to any `=`.
static bool is_flag(const char *word, const char *name) {
  word += word[1] == '-' ? 2 : 1;
  while (*name && (*word == *name || (*word == '-' && *name == '_'))) word++, name++;
  return !*name && (!*word || *word == '=');
}

static bool parse_count(const char *name, const char *text, int64_t least, int64_t most,
                        int64_t *count) {
  char *end;
  errno = 0;
  *count = strtoll(text, &end, 10);
  if (end != text && !*end && !errno && *count >= least && *count <= most) return true;
  return text_complain("--%s needs a whole number from %" PRId64 " to %" PRId64 ", got '%s'", name,
                       least, most, text);
}

static bool parse_mode(const char *text, print_mode *mode) {
  static const char *const names[] = {"none", "summary", "all"};
  for (*mode = PRINT_NONE; *mode <= PRINT_ALL; ++*mode) {
    if (strcmp(text, names[*mode]) == 0) return true;
  }
  return text_complain("--print_output needs none, summary or all, got '%s'", text);
}

bool flags_parse(runner_flags *flags, int argc, char **argv) {
  *flags = (runner_flags){.model_path = "model.iron",
                          .method_name = "",
                          .inputs = "",
                          .output_file = "",
                          .profile = "",
                          .gpu_driver = ""};
  const char *executions = "1", *threads = "-1", *device = "-1", *mode = "summary", *seed = "0";
  const struct {
    const char *name, **text;
    bool *is_set;
  } known[] = {
      {"model_path", &flags->model_path, NULL},
      {"method_name", &flags->method_name, NULL},
      {"inputs", &flags->inputs, NULL},
      {"output_file", &flags->output_file, NULL},
      {"profile", &flags->profile, NULL},
      {"num_executions", &executions, NULL},
      {"seed", &seed, NULL},
      {"cpu_threads", &threads, NULL},
      {"gpu_device", &device, NULL},
      {"gpu_driver", &flags->gpu_driver, NULL},
      {"print_output", &mode, NULL},
      {"self_test", NULL, &flags->self_test},
      {"mmap", NULL, &flags->mmap},
      {"help", NULL, &flags->help},
      {"h", NULL, &flags->help},
  };
  enum { KNOWN = sizeof known / sizeof *known };
  for (int i = 1; i < argc; i++) {
    const char *word = argv[i], *equals = strchr(word, '=');
    if (word[0] != '-') {
      return text_complain("'%s' follows no flag; give --model_path FILE and --inputs A,B", word);
    }
    int k = 0;
    while (k < KNOWN && !is_flag(word, known[k].name)) k++;
    if (k == KNOWN) return text_complain("there is no flag %s; see --help", word);
    if (known[k].is_set) {
      if (equals) return text_complain("%s: that flag takes no value", word);
      *known[k].is_set = true;
    } else if (equals || i + 1 < argc) {
      *known[k].text = equals ? equals + 1 : argv[++i];
    } else {
      return text_complain("%s needs a value; see --help", word);
    }
  }
  if (flags->self_test && (*flags->inputs || *flags->output_file || *flags->profile)) {
    return text_complain("--self-test takes no --inputs, --output_file or --profile");
  }
  return parse_count("num_executions", executions, 1, UINT32_MAX, &flags->num_executions) &&
         parse_count("cpu_threads", threads, -1, CASTIRON_MAX_THREADS, &flags->cpu_threads) &&
         parse_count("gpu_device", device, -1, INT32_MAX, &flags->gpu_device) &&
         parse_count("seed", seed, 0, INT64_MAX, &flags->seed) &&
         parse_mode(mode, &flags->print_output);
}
