// All that the runner asks of the operating system. Paths and text are UTF-8, and a failure sets
// `errno`. host_posix.c and host_windows.c are each empty on the other's systems.
#pragma once

#include <stdbool.h>
#include <stdio.h>

enum { HOST_PATH_BYTES = 4096 };

void host_start(void);
double host_milliseconds(void);
// `bytes` is a multiple of `alignment`.
void *host_allocate(size_t alignment, size_t bytes);
void host_free(void *memory);
void host_print(FILE *stream, const char *text);

FILE *host_open(const char *path, const char *mode);
bool host_is_directory(const char *path);
// A device or a pipe, which is written to and not replaced.
bool host_is_special(const char *path);
bool host_is_same_file(const char *a, const char *b);
// The descriptor that a link such as /dev/stdout stands for, as a new stream; or NULL.
FILE *host_open_redirection(const char *path);
// The file that a symbolic link leads to, or else `path`.
void host_follow_links(const char *path, char target[HOST_PATH_BYTES]);
// Gives a new file the permissions of the one that it will replace, if there is one.
void host_copy_permissions(const char *from, FILE *to);
// Waits until the disk has what was flushed.
bool host_sync(FILE *stream);
// `from` is closed.
bool host_replace(const char *from, const char *to);
void host_remove(const char *path);
