#include "message.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { LONGEST_PATH_SHOWN = 400 };

static void write_at(castiron_message *message, size_t at, const char *format, va_list values) {
  vsnprintf(message->text + at, sizeof message->text - at, format, values);
}

castiron_status fail(castiron_message *message, castiron_status status, const char *format, ...) {
  if (!message) return status;
  va_list values;
  va_start(values, format);
  write_at(message, 0, format, values);
  va_end(values);
  return status;
}

void message_append(castiron_message *message, const char *format, ...) {
  if (!message) return;
  va_list values;
  va_start(values, format);
  write_at(message, strlen(message->text), format, values);
  va_end(values);
}

void message_shorten(castiron_message *message, size_t room) {
  if (!message) return;
  size_t longest = sizeof message->text - sizeof "...: " - LONGEST_PATH_SHOWN - room;
  if (strlen(message->text) <= longest) return;
  memcpy(message->text + longest - strlen("...;"), "...;", sizeof "...;");
}

void message_name_file(castiron_message *message, const char *path) {
  if (!message) return;
  castiron_message reason = *message;
  size_t length = strlen(path);
  size_t hidden = length > LONGEST_PATH_SHOWN ? length - LONGEST_PATH_SHOWN : 0;
  message->text[0] = '\0';
  message_append(message, "%s%s: %s", hidden ? "..." : "", path + hidden, reason.text);
}
