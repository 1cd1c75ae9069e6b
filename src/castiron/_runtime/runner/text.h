// Text for people. Names come from files, so none reaches a terminal unescaped.
#pragma once

#include <stdbool.h>
#include <stdio.h>

#include "castiron.h"

__attribute__((format(printf, 2, 3))) void text_print(FILE *stream, const char *format, ...);
// One line on stderr. Returns false.
__attribute__((format(printf, 1, 2))) bool text_complain(const char *format, ...);
// As a JSON string.
void text_quote(FILE *stream, const char *text);

bool text_ends_with(const char *text, const char *ending);

typedef struct {
  char text[256];
} shape_text;

// As "[2, 3]".
shape_text text_of_shape(const int64_t *shape, uint32_t rank);
// As "[batch=1..8, 3]".
shape_text text_of_bounds(const castiron_port *port);
