#include "text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

#include "host.h"

static void print_escaped(FILE *stream, const char *format, va_list values) {
  char line[4096], escaped[4 * sizeof line], *end = escaped;
  vsnprintf(line, sizeof line, format, values);
  for (const unsigned char *at = (const unsigned char *)line; *at; at++) {
    bool is_high_control = at[0] == 0xC2 && at[1] >= 0x80 && at[1] < 0xA0;  // above ASCII
    if (is_high_control) at++;
    if (is_high_control || *at < ' ' || *at == 0x7F) {
      end += snprintf(end, sizeof "\\x00", "\\x%02x", *at);
    } else {
      *end++ = (char)*at;
    }
  }
  *end = '\0';
  host_print(stream, escaped);
}

void text_print(FILE *stream, const char *format, ...) {
  va_list values;
  va_start(values, format);
  print_escaped(stream, format, values);
  va_end(values);
  fputc('\n', stream);
}

bool text_complain(const char *format, ...) {
  fflush(stdout);
  fputs("castiron-run: ", stderr);
  va_list values;
  va_start(values, format);
  print_escaped(stderr, format, values);
  va_end(values);
  fputc('\n', stderr);
  return false;
}

void text_quote(FILE *stream, const char *text) {
  fputc('"', stream);
  for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
    fprintf(stream, *at < ' ' || *at == '"' || *at == '\\' ? "\\u%04x" : "%c", *at);
  }
  fputc('"', stream);
}

bool text_ends_with(const char *text, const char *ending) {
  size_t length = strlen(text), wanted = strlen(ending);
  return length >= wanted && strcmp(text + length - wanted, ending) == 0;
}

__attribute__((format(printf, 2, 3))) static void append(shape_text *to, const char *format, ...) {
  size_t used = strlen(to->text);
  va_list values;
  va_start(values, format);
  vsnprintf(to->text + used, sizeof to->text - used, format, values);
  va_end(values);
}

shape_text text_of_shape(const int64_t *shape, uint32_t rank) {
  shape_text result = {"["};
  for (uint32_t i = 0; i < rank; i++) append(&result, "%s%" PRId64, i ? ", " : "", shape[i]);
  append(&result, "]");
  return result;
}

shape_text text_of_bounds(const castiron_port *port) {
  shape_text result = {"["};
  for (uint32_t i = 0; i < port->rank; i++) {
    const castiron_dim *dim = &port->dims[i];
    if (i) append(&result, ", ");
    if (dim->lower != dim->upper) {
      append(&result, "%s%s%" PRId64 "..", dim->name, dim->name[0] ? "=" : "", dim->lower);
    }
    append(&result, "%" PRId64, dim->upper);
  }
  append(&result, "]");
  return result;
}
