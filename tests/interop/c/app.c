// An application with two exported models. All that goes in and out is in one struct, which comes
// from stdin and goes to stdout; as WebAssembly, app.mjs does that.
#include "picture/picture.h"
#include "words/words.h"

static struct {
  int64_t ids[WORDS_STEP_IN_IDS_COUNT], found_shape[1], rows_shape[2];
  float image[PICTURE_FORWARD_IN_IMAGE_COUNT], features[PICTURE_FORWARD_OUT_OUTPUT_COUNT];
  float rows[WORDS_STEP_OUT_0_COUNT], found[WORDS_STEP_OUT_1_COUNT];
  float totals[4][WORDS_READ_OUT_OUTPUT_COUNT];
  char messages[3][512];
} io;

static picture_memory picture;
static words_memory words, other_words;

static void keep(int place, const char *message) {
  for (int i = 0; message && message[i] && i < 511; i++) io.messages[place][i] = message[i];
}

static const char *step(int64_t count) {
  return words_step(&words, io.ids, &count, io.rows, io.rows_shape, io.found, io.found_shape);
}

void *data(void) { return &io; }

void run(void) {
  keep(0, picture_forward(&picture, io.image, io.features));
  keep(0, words_read(&words, io.totals[0]));
  keep(0, step(2));
  keep(0, step(5));
  keep(0, words_read(&words, io.totals[1]));
  keep(0, words_read(&other_words, io.totals[2]));
  words_reset(&words);
  keep(0, words_read(&words, io.totals[3]));
  keep(1, step(WORDS_STEP_IN_IDS_COUNT + 1));
  keep(2, step(6));
  words_reset(&words);
  keep(0, step(5));
}

#ifndef __wasm__
#include <stdio.h>

int main(void) {
  if (fread(&io, sizeof io, 1, stdin) != 1) return 1;
  run();
  return fwrite(&io, sizeof io, 1, stdout) != 1;
}
#endif
