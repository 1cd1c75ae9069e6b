#define _XOPEN_SOURCE 700

#include "host.h"

#ifndef _WIN32

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

// A write past the limit on a file's size then fails, and its temporary file is removed.
void host_start(void) { signal(SIGXFSZ, SIG_IGN); }

double host_milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e3 + (double)now.tv_nsec * 1e-6;
}

void *host_allocate(size_t alignment, size_t bytes) { return aligned_alloc(alignment, bytes); }

void host_free(void *memory) { free(memory); }

void host_print(FILE *stream, const char *text) { fputs(text, stream); }

FILE *host_open(const char *path, const char *mode) { return fopen(path, mode); }

bool host_is_directory(const char *path) {
  struct stat facts;
  return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

bool host_is_special(const char *path) {
  struct stat facts;
  return stat(path, &facts) == 0 && !S_ISREG(facts.st_mode) && !S_ISDIR(facts.st_mode);
}

static bool is_same(const struct stat *a, const struct stat *b) {
  return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

bool host_is_same_file(const char *a, const char *b) {
  struct stat first, second;
  return stat(a, &first) == 0 && stat(b, &second) == 0 && is_same(&first, &second);
}

// It looks among a shell's descriptors, 1 to 9.
FILE *host_open_redirection(const char *path) {
  struct stat named, open;
  if (lstat(path, &named) != 0 || !S_ISLNK(named.st_mode) || stat(path, &named) != 0) return NULL;
  for (int descriptor = 1; descriptor <= 9; descriptor++) {
    if (fstat(descriptor, &open) == 0 && is_same(&named, &open) &&
        (fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY) {
      return fdopen(dup(descriptor), "wb");
    }
  }
  return NULL;
}

void host_follow_links(const char *path, char target[HOST_PATH_BYTES]) {
  char *real = realpath(path, NULL);
  snprintf(target, HOST_PATH_BYTES, "%s", real ? real : path);
  free(real);
}

void host_copy_permissions(const char *from, FILE *to) {
  struct stat old;
  if (stat(from, &old) == 0) fchmod(fileno(to), old.st_mode & 0777);
}

bool host_sync(FILE *stream) { return fsync(fileno(stream)) == 0; }

bool host_replace(const char *from, const char *to) { return rename(from, to) == 0; }

void host_remove(const char *path) { unlink(path); }

#endif
