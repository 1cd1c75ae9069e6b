// The little of whisper.cpp that the benchmark calls, without the structs that ctypes would repeat.

#include <whisper.h>

struct whisper_context *shim_open(const char *path, int flash_attention) {
  struct whisper_context_params params = whisper_context_default_params();
  params.use_gpu = false;
  params.flash_attn = flash_attention;
  return whisper_init_from_file_with_params(path, params);
}

// Greedy, in English, with no second tries and no earlier text. It gives the count of segments.
int shim_transcribe(struct whisper_context *context, const float *samples, int count, int threads) {
  struct whisper_full_params params = whisper_full_default_params(WHISPER_SAMPLING_GREEDY);
  params.n_threads = threads;
  params.n_max_text_ctx = 0;
  params.temperature_inc = 0;
  params.greedy.best_of = 1;
  params.print_progress = false;
  if (whisper_full(context, params, samples, count)) return -1;
  return whisper_full_n_segments(context);
}

const char *shim_text(struct whisper_context *context, int segment) {
  return whisper_full_get_segment_text(context, segment);
}
