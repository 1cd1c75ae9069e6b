// Counts allocations for api_driver.c, as a sanitizer does on Linux. The linker wraps both.
#include "system.h"

void __sanitizer_malloc_hook(const volatile void *memory, size_t bytes);

void *__real_calloc(size_t, size_t);
void *__wrap_calloc(size_t count, size_t bytes) {
  __sanitizer_malloc_hook(NULL, count * bytes);
  return __real_calloc(count, bytes);
}

castiron_status __real_system_allocate(region *, uint64_t, const char *, castiron_message *);
castiron_status __wrap_system_allocate(region *memory, uint64_t bytes, const char *purpose,
                                       castiron_message *message) {
  __sanitizer_malloc_hook(NULL, bytes);
  return __real_system_allocate(memory, bytes, purpose, message);
}
