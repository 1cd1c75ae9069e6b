// tokenizer.h with no library: a text is token ids with spaces between, for another program to
// read.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "tokenizer.h"

struct tokenizer {
  char nothing;
};

tokenizer *tokenizer_open(const char *json, size_t bytes) {
  (void)json, (void)bytes;
  return malloc(sizeof(tokenizer));
}

void tokenizer_close(tokenizer *self) { free(self); }

int64_t tokenizer_encode(const tokenizer *self, const char *text, int64_t *tokens, size_t room) {
  (void)self;
  size_t count = 0;
  int64_t token;
  for (int used; sscanf(text, "%18" SCNd64 " %n", &token, &used) == 1; text += used, count++) {
    if (count < room) tokens[count] = token;
  }
  return *text ? -1 : (int64_t)count;
}

int64_t tokenizer_decode(const tokenizer *self, const int64_t *tokens, size_t count, char *text,
                         size_t room) {
  (void)self;
  size_t length = 0;
  for (size_t i = 0; i < count; i++) {
    char word[24];
    snprintf(word, sizeof word, "%s%" PRId64, i ? " " : "", tokens[i]);
    for (const char *each = word; *each; each++, length++) {
      if (length < room) text[length] = *each;
    }
  }
  return (int64_t)length;
}
