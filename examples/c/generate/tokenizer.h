// What generate.c needs of a tokenizer. Write these four functions over the library of your choice.
#ifndef TOKENIZER_H
#define TOKENIZER_H

#include <stddef.h>
#include <stdint.h>

typedef struct tokenizer tokenizer;

// `json` is the model's tokenizer.json, which is not terminated. Returns NULL if it cannot be used.
tokenizer *tokenizer_open(const char *json, size_t bytes);
void tokenizer_close(tokenizer *self);

// Each returns the length of its whole result, or -1, and writes as much as there is room for.
// Text is UTF-8. That which `tokenizer_decode` writes is not terminated.
int64_t tokenizer_encode(const tokenizer *self, const char *text, int64_t *tokens, size_t room);
int64_t tokenizer_decode(const tokenizer *self, const int64_t *tokens, size_t count, char *text,
                         size_t room);

#endif
