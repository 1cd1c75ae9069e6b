// Continues a text with a language model, by its likeliest tokens. Link it with any tokenizer.h:
//
//   cc generate.c token_ids.c $(pkg-config --cflags --libs castiron) -o generate
//   ./generate llm.iron "6403 1980 253 655" 32
//
// For plain text, hugging_face.c is one over Hugging Face's library.
#include <castiron.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tokenizer.h"

static void quit(const char *reason) {
  fprintf(stderr, "%s\n", reason);
  exit(1);
}

static void *allocate(size_t count, size_t size) {
  void *memory = calloc(count, size);
  if (!memory) quit("out of memory");
  return memory;
}

// A terminated copy.
static char *attachment(const castiron_program *program, const char *name) {
  uint64_t bytes;
  const void *found = castiron_get_attachment(program, name, &bytes);
  if (!found) quit("this is not a language model");
  return memcpy(allocate(bytes + 1, 1), found, bytes);
}

// Where a value of generation.json starts. An application would use its JSON library.
static char *setting(char *json, const char *key) {
  char *found = strstr(json, key);
  if (!found) quit("the model's settings are incomplete");
  return found + strlen(key);
}

static bool is_in_list(char *list, int64_t token) {
  for (char *end;; list = end + 1) {
    int64_t item = strtoll(list, &end, 10);
    if (end != list && item == token) return true;
    if (*end != ',') return false;
  }
}

static uint32_t method_named(const castiron_program *program, const char *name) {
  const castiron_method *method;
  uint32_t number = 0;
  while ((method = castiron_get_method(program, number)) && strcmp(method->name, name)) number++;
  if (!method) quit("this example needs a causal language model");
  return number;
}

// Reads tokens from `position` up to `length` into the cache, and returns the likeliest next one.
static int64_t next_token(castiron_program *program, const char *name, int64_t *tokens,
                          int64_t position, int64_t length) {
  uint32_t method = method_named(program, name);
  int64_t most = castiron_get_port(program, method, 0)->dims[0].upper;
  int64_t vocabulary = castiron_get_port(program, method, 2)->dims[0].upper;
  float *logits = allocate((size_t)vocabulary, sizeof *logits);
  for (int64_t count; position < length; position += count) {
    count = length - position < most ? length - position : most;
    castiron_tensor tensors[] = {{tokens + position, (size_t)count * sizeof *tokens, &count},
                                 {&position, sizeof position, NULL},
                                 {logits, (size_t)vocabulary * sizeof *logits, NULL}};
    castiron_call call = {
        .size = sizeof call, .method = method, .tensor_count = 3, .tensors = tensors};
    castiron_message message;
    if (castiron_run(program, &call, &message)) quit(message.text);
  }
  int64_t best = 0;
  for (int64_t token = 1; token < vocabulary; token++)
    best = logits[token] > logits[best] ? token : best;
  free(logits);
  return best;
}

// Prints the text from byte `shown` on, and returns how much is then shown. A token's text depends
// on those before it, and a character that lacks its last bytes must wait for them.
static size_t show(const tokenizer *words, const int64_t *tokens, int64_t count, size_t shown) {
  int64_t bytes = tokenizer_decode(words, tokens, (size_t)count, NULL, 0);
  if (bytes < 0) quit("the tokenizer cannot decode the text");
  size_t end = (size_t)bytes;
  char *text = allocate(end + 1, 1);
  tokenizer_decode(words, tokens, (size_t)count, text, end);
  while (end >= 3 && memcmp(text + end - 3, "\xef\xbf\xbd", 3) == 0) end -= 3;
  if (end > shown) shown += fwrite(text + shown, 1, end - shown, stdout);
  fflush(stdout);
  free(text);
  return shown;
}

int main(int argc, char **argv) {
  if (argc != 4) quit("usage: generate LLM.iron PROMPT MAX_TOKENS");
  castiron_program *program;
  castiron_message message;
  if (castiron_load_file(argv[1], NULL, &program, &message)) quit(message.text);
  char *json = attachment(program, "tokenizer.json"),
       *settings = attachment(program, "generation.json");
  tokenizer *words = tokenizer_open(json, strlen(json));
  if (!words) quit("the tokenizer library cannot read the model's tokenizer");

  int64_t context = atoll(setting(settings, "\"context\":"));
  char *stop_tokens = setting(settings, "\"stop_tokens\": [");
  int64_t *tokens = allocate((size_t)context + 1, sizeof *tokens);
  int64_t length = tokenizer_encode(words, argv[2], tokens, (size_t)context);
  if (length < 0) quit("the tokenizer cannot encode the prompt");
  if (length == 0 || length > context) quit("the prompt is empty, or longer than the context");

  size_t shown = show(words, tokens, length, 0);
  for (int64_t held = 0, left = atoll(argv[3]); left > 0 && length <= context; left--) {
    tokens[length] = next_token(program, held ? "decode" : "prefill", tokens, held, length);
    if (is_in_list(stop_tokens, tokens[length])) break;
    held = length++;
    shown = show(words, tokens, length, shown);
  }
  putchar('\n');

  free(tokens);
  free(settings);
  free(json);
  tokenizer_close(words);
  castiron_free(program);
}
