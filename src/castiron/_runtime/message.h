// Writing a failure's message. What does not fit is cut off, and `message` may be NULL.
#pragma once

#include "castiron.h"

#define PRINTF(format_index) __attribute__((format(printf, format_index, format_index + 1)))

// Returns from the calling function unless `call` succeeds.
#define TRY(call)                               \
  do {                                          \
    castiron_status status_ = (call);           \
    if (status_ != CASTIRON_OK) return status_; \
  } while (0)

// Starts the message, and returns `status`.
PRINTF(3)
castiron_status fail(castiron_message *message, castiron_status status, const char *format, ...);
PRINTF(2) void message_append(castiron_message *message, const char *format, ...);
// Puts "path: " before it.
void message_name_file(castiron_message *message, const char *path);

// Cuts a list short, so that `room` more bytes fit, and a file's name too.
void message_shorten(castiron_message *message, size_t room);
