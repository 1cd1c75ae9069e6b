// The little of llama.cpp that the benchmark calls, without the structs that ctypes would repeat.

#include <llama.h>
#include <stddef.h>

uint32_t shim_quantize(const char *from, const char *to, int bits) {
  llama_backend_init();
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = bits == 4 ? LLAMA_FTYPE_MOSTLY_Q4_0 : LLAMA_FTYPE_MOSTLY_Q8_0;
  return llama_model_quantize(from, to, &params);
}

struct llama_context *shim_open(const char *path, int threads, int context, int flash_attention,
                                int batch) {
  llama_backend_init();
  struct llama_model_params loading = llama_model_default_params();
  loading.load_mode = LLAMA_LOAD_MODE_NONE;  // a mapped file cannot be in huge pages
  struct llama_model *model = llama_model_load_from_file(path, loading);
  if (!model) return NULL;
  struct llama_context_params params = llama_context_default_params();
  params.n_ctx = context;
  params.n_ubatch = batch;
  params.n_threads = params.n_threads_batch = threads;
  params.flash_attn_type =
      flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  return llama_init_from_model(model, params);
}

int32_t shim_vocabulary(struct llama_context *context) {
  return llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
}

// The logits after `tokens`, which continue the last call's unless `position` is 0.
float *shim_decode(struct llama_context *context, llama_token *tokens, int count, int position) {
  if (position == 0) llama_memory_clear(llama_get_memory(context), false);
  if (llama_decode(context, llama_batch_get_one(tokens, count))) return NULL;
  return llama_get_logits_ith(context, -1);
}
