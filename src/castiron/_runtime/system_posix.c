// The part of system.h that is the same on Linux, Android and macOS.
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include "system.h"

#ifndef _WIN32

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "message.h"

enum { WORKER_STACK = 4 << 20 };

// ---- Files

static castiron_status unreadable(castiron_message *message, const char *reason) {
  return fail(message, CASTIRON_UNREADABLE, "cannot read the file: %s", reason);
}

castiron_status system_open(const char *path, system_file *file, uint64_t *bytes,
                            castiron_message *message) {
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe would wait for a writer
  if (descriptor < 0) return unreadable(message, strerror(errno));
  struct stat facts;
  const char *problem = fstat(descriptor, &facts) != 0 ? strerror(errno)
                        : S_ISDIR(facts.st_mode)       ? "it is a directory"
                        : !S_ISREG(facts.st_mode)      ? "it is not a regular file"
                                                       : NULL;
  if (problem) {
    close(descriptor);
    return unreadable(message, problem);
  }
  *file = descriptor;
  *bytes = (uint64_t)facts.st_size;
  return CASTIRON_OK;
}

castiron_status system_read(system_file file, char *into, uint64_t offset, uint64_t bytes,
                            castiron_message *message) {
  for (uint64_t done = 0; done < bytes;) {
    ssize_t got = pread((int)file, into + done, bytes - done, (off_t)(offset + done));
    if (got == 0) return unreadable(message, "it shrank while it was being read");
    if (got < 0 && errno != EINTR) return unreadable(message, strerror(errno));
    if (got > 0) done += (uint64_t)got;
  }
  return CASTIRON_OK;
}

castiron_status system_map_file(region *memory, system_file file, uint64_t bytes,
                                castiron_message *message) {
  void *start = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, (int)file, 0);
  if (start == MAP_FAILED) return unreadable(message, strerror(errno));
  *memory = (region){start, bytes};
  return CASTIRON_OK;
}

void system_close(system_file file) { close((int)file); }

// ---- Threads

static void *run_thread(void *argument) {
  system_thread *thread = argument;
  thread->body(thread->argument);
  return NULL;
}

bool system_start_thread(system_thread *thread, void (*body)(void *), void *argument) {
  *thread = (system_thread){.body = body, .argument = argument};
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes) != 0) return false;
  pthread_attr_setstacksize(&attributes, WORKER_STACK);  // musl's default is only 128 KB
  sigset_t blocked, previous;
  sigfillset(&blocked);
  // A crash should still reach the application's handler.
  static const int crashes[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
  for (size_t i = 0; i < sizeof crashes / sizeof *crashes; i++) sigdelset(&blocked, crashes[i]);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);
  pthread_t handle = 0;
  bool started = pthread_create(&handle, &attributes, run_thread, thread) == 0;
  thread->handle = (uintptr_t)handle;
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  pthread_attr_destroy(&attributes);
  return started;
}

void system_join_thread(system_thread *thread) { pthread_join((pthread_t)thread->handle, NULL); }

void system_yield(void) { sched_yield(); }

static uint32_t fork_count;  // written only in a new child, which has one thread
static void count_fork(void) { fork_count++; }
static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

uint32_t system_fork_count(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  return fork_count;
}

// ---- Libraries

void *system_open_library(const char *path, const char **why) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  const char *error = library ? NULL : dlerror();
  if (error) *why = error;
  return library;
}

void *system_find_symbol(void *library, const char *name) { return dlsym(library, name); }

#endif
