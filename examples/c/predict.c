// Runs a model that takes one float32 tensor and returns one, and prints its largest output.
//
//   cc predict.c $(pkg-config --cflags --libs castiron) -o predict && ./predict model.iron
#include <castiron.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_AXES = 8 };

static void quit(const char *reason) {
  fprintf(stderr, "%s\n", reason);
  exit(1);
}

static size_t count_of(const int64_t *shape, uint32_t rank) {
  size_t count = 1;
  for (uint32_t axis = 0; axis < rank; axis++) count *= (size_t)shape[axis];
  return count;
}

int main(int argc, char **argv) {
  if (argc != 2) quit("usage: predict MODEL.iron");
  castiron_program *program;
  castiron_message message;
  if (castiron_load_file(argv[1], NULL, &program, &message)) quit(message.text);

  const castiron_method *method = castiron_get_method(program, 0);
  const castiron_port *in = castiron_get_port(program, 0, 0);
  const castiron_port *out = castiron_get_port(program, 0, 1);
  if (method->input_count != 1 || method->output_count != 1 || in->dtype != CASTIRON_FLOAT32 ||
      out->dtype != CASTIRON_FLOAT32 || in->rank > MOST_AXES || out->rank > MOST_AXES) {
    quit("this example needs one float32 input and one float32 output");
  }

  // Choose the input's sizes within their bounds, and ask how large the output can then be.
  int64_t x_shape[MOST_AXES], y_shape[MOST_AXES];
  for (uint32_t axis = 0; axis < in->rank; axis++) x_shape[axis] = in->dims[axis].upper;
  size_t x_count = count_of(x_shape, in->rank);
  castiron_tensor tensors[] = {{NULL, x_count * sizeof(float), x_shape}, {NULL, 0, y_shape}};
  castiron_call call = {.size = sizeof call, .tensor_count = 2, .tensors = tensors};
  if (castiron_bind(program, &call, &message)) quit(message.text);

  float *x = tensors[0].data = malloc(tensors[0].bytes);
  float *y = tensors[1].data = malloc(tensors[1].bytes);
  if (!x || !y) quit("out of memory");
  for (size_t i = 0; i < x_count; i++) x[i] = (float)i / (float)x_count;
  if (castiron_run(program, &call, &message)) quit(message.text);

  size_t best = 0, y_count = count_of(y_shape, out->rank);
  for (size_t i = 1; i < y_count; i++) best = y[i] > y[best] ? i : best;
  if (y_count > 0) printf("'%s' is largest at %zu: %.6g\n", out->name, best, y[best]);

  free(x);
  free(y);
  castiron_free(program);
}
