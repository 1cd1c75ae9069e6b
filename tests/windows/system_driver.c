// The parts of system.h that no call of castiron.h shows.
#include <string.h>
#include <windows.h>

#include "check.h"
#include "system.h"

static void check_zeroing(uint64_t offset, uint64_t bytes) {
  region memory;
  CHECK(system_reserve(&memory, 1 << 20, 0, "", NULL) == CASTIRON_OK);
  memset(memory.start, 1, memory.bytes);
  system_zero(memory, offset, bytes);
  for (uint64_t at = 0; at < memory.bytes; at++) {
    CHECK(memory.start[at] == (at < offset || at >= offset + bytes));
  }
  system_release(memory);
}

static bool is_free(region memory) {
  MEMORY_BASIC_INFORMATION facts;
  return VirtualQuery(memory.start, &facts, sizeof facts) && facts.State == MEM_FREE;
}

static void check_releasing(const char *path) {
  region memory;
  system_file file;
  uint64_t bytes;
  CHECK(system_open(path, &file, &bytes, NULL) == CASTIRON_OK);
  CHECK(system_map_file(&memory, file, bytes, NULL) == CASTIRON_OK && !is_free(memory));
  system_close(file);
  system_release(memory);
  CHECK(is_free(memory));
  CHECK(system_map_code(&memory, "\xC3", 1, NULL) == CASTIRON_OK && !is_free(memory));
  system_release(memory);
  CHECK(is_free(memory));
  CHECK(system_allocate(&memory, UINT64_C(1) << 60, "", NULL) == CASTIRON_NO_MEMORY);
}

static void check_the_machine(void) {
  DWORD_PTR allowed, all;
  CHECK(GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all));
  CHECK(system_usable_cores("") <= (uint32_t)__builtin_popcountll(allowed));
  printf("%u cores\n", system_usable_cores(""));
  CHECK(SetProcessAffinityMask(GetCurrentProcess(), allowed & -allowed));
  CHECK(system_usable_cores("") == 1);
  CHECK(system_usable_memory("") > 1 << 28 && system_usable_memory("") < UINT64_MAX);
}

static void check_libraries(void) {
  const char *why = "";
  void *library = system_open_library("kernel32.dll", &why);
  CHECK(library && system_find_symbol(library, "Sleep") && !system_find_symbol(library, "Wake"));
  CHECK(!system_open_library("C:\\no such.dll", &why) && strstr(why, "not found"));
}

int main(int count, char **arguments) {
  CHECK(count == 2);
  check_zeroing(5, 100);
  check_zeroing(4097, 700001);
  check_zeroing(0, 1 << 20);
  check_releasing(arguments[1]);
  check_libraries();
  check_the_machine();
  puts("passed");
}
