// What the runtime's C tests need of POSIX.
#include <pthread.h>
#include <unistd.h>
#include <windows.h>

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *),
                   void *argument) {
  (void)attributes;
  LPTHREAD_START_ROUTINE start = (LPTHREAD_START_ROUTINE)(uintptr_t)body;
  *thread = (pthread_t)CreateThread(NULL, 0, start, argument, 0, NULL);
  return !*thread;
}

int pthread_join(pthread_t thread, void **result) {
  (void)result;
  return WaitForSingleObject((HANDLE)thread, INFINITE) || !CloseHandle((HANDLE)thread);
}

int usleep(useconds_t microseconds) { return (int)SleepEx(microseconds / 1000, FALSE); }
