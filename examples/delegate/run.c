// castiron-run, with the delegate that compile.py compiles for.
#include <castiron.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static castiron_status open_region(void *user, const castiron_region *region, void **handle,
                                   castiron_message *message) {
  (void)user;
  *handle = calloc(region->bytes + 1, 1);
  if (!*handle) {
    snprintf(message->text, sizeof message->text, "out of memory");
    return CASTIRON_NO_MEMORY;
  }
  memcpy(*handle, region->payload, region->bytes);
  return CASTIRON_OK;
}

static castiron_status run_region(void *handle, const castiron_operand *operands,
                                  uint32_t input_count, uint32_t output_count,
                                  castiron_message *message) {
  (void)output_count, (void)message;
  const float *input = operands[0].data;
  float *output = operands[input_count].data;
  int64_t count = 1;
  for (uint32_t axis = 0; axis < operands[0].rank; axis++) count *= operands[0].shape[axis];
  for (int64_t i = 0; i < count; i++) {
    float x = input[i];
    for (const char *letter = handle; *letter; letter++) {
      x = *letter == 't' ? tanhf(x) : x < 0 ? 0 : x;
    }
    output[i] = x;
  }
  return CASTIRON_OK;
}

int main(int argc, char **argv) {
  const castiron_delegate activations = {.size = sizeof activations,
                                         .name = "activations",
                                         .open = open_region,
                                         .run = run_region,
                                         .close = free};
  const castiron_delegate *delegates[] = {&activations, NULL};
  const castiron_options options = {.size = sizeof options, .delegates = delegates};
  return castiron_runner_main(argc, argv, &options);
}
