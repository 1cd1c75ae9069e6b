// Windows 10 and later.
#include "system.h"

#ifdef _WIN32

#include <inttypes.h>

#include "message.h"
#include "windows_text.h"

enum { PAGE = 4096, WORKER_STACK = 4 << 20 };
enum { LEAST_RETURNED_BYTES = 256 << 10 };  // fewer are not worth the page faults that follow

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static uint64_t round_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

// Fails with `what`, and the system's words for `error`.
static castiron_status fail_for(DWORD error, castiron_message *message, castiron_status status,
                                const char *what) {
  wchar_t words[512];
  DWORD flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS;
  DWORD length = FormatMessageW(flags, NULL, error, 0, words, ARRAYSIZE(words), NULL);
  while (length > 0 && (words[length - 1] <= L' ' || words[length - 1] == L'.')) length--;
  words[length] = L'\0';
  char *text = narrow_text(words);
  fail(message, status, "%s: %s (Windows error %lu)", what, text ? text : "", error);
  free(text);
  return status;
}

// ---- Memory

castiron_status system_allocate(region *memory, uint64_t bytes, const char *purpose,
                                castiron_message *message) {
  uint64_t whole = round_up(bytes ? bytes : 1, PAGE);
  char *start = bytes > SIZE_MAX / 2
                    ? NULL
                    : VirtualAlloc(NULL, whole, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!start) {
    return fail(message, CASTIRON_NO_MEMORY, "cannot allocate %" PRIu64 " bytes for %s", bytes,
                purpose);
  }
  *memory = (region){start, whole};
  return CASTIRON_OK;
}

// Windows promises no more than its memory and page file hold. Unwritten pages still take neither.
castiron_status system_reserve(region *memory, uint64_t bytes, uint64_t dense_bytes,
                               const char *purpose, castiron_message *message) {
  (void)dense_bytes;
  return system_allocate(memory, bytes, purpose, message);
}

void system_zero(region memory, uint64_t offset, uint64_t bytes) {
  uint64_t first = round_up(offset, PAGE), end = offset + bytes, last = end / PAGE * PAGE;
  if (bytes >= LEAST_RETURNED_BYTES &&
      VirtualFree(memory.start + first, last - first, MEM_DECOMMIT)) {
    // It fails only if another process took the last of the system's memory in between.
    while (!VirtualAlloc(memory.start + first, last - first, MEM_COMMIT, PAGE_READWRITE)) Sleep(10);
    memset(memory.start + offset, 0, first - offset);
    memset(memory.start + last, 0, end - last);
  } else {
    memset(memory.start + offset, 0, bytes);
  }
}

castiron_status system_map_code(region *memory, const char *image, uint64_t bytes,
                                castiron_message *message) {
  TRY(system_allocate(memory, bytes, "the code", message));
  memcpy(memory->start, image, bytes);
  DWORD previous;
  if (!VirtualProtect(memory->start, memory->bytes, PAGE_EXECUTE_READ, &previous)) {
    return fail_for(GetLastError(), message, CASTIRON_NO_MEMORY,
                    "the system refuses to make the model's code executable; check whether "
                    "Arbitrary Code Guard is on");
  }
  FlushInstructionCache(GetCurrentProcess(), memory->start, bytes);
  return CASTIRON_OK;
}

void system_release(region memory) {
  if (memory.start && !VirtualFree(memory.start, 0, MEM_RELEASE)) UnmapViewOfFile(memory.start);
}

// ---- Files

static castiron_status unreadable(castiron_message *message, const char *reason) {
  return fail(message, CASTIRON_UNREADABLE, "cannot read the file: %s", reason);
}

static castiron_status cannot_read(castiron_message *message, DWORD error) {
  return fail_for(error, message, CASTIRON_UNREADABLE, "cannot read the file");
}

castiron_status system_open(const char *path, system_file *file, uint64_t *bytes,
                            castiron_message *message) {
  wchar_t *wide = wide_path(path);
  if (!wide) return cannot_read(message, GetLastError());
  // Others may rename it, which is how it is replaced. Overlapped reads do not wait for each other.
  DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
  DWORD flags = FILE_FLAG_OVERLAPPED | FILE_FLAG_BACKUP_SEMANTICS;  // the second opens a directory
  HANDLE handle = CreateFileW(wide, GENERIC_READ, sharing, NULL, OPEN_EXISTING, flags, NULL);
  DWORD error = GetLastError();
  free(wide);
  if (handle == INVALID_HANDLE_VALUE) return cannot_read(message, error);
  FILE_STANDARD_INFO facts = {0};
  bool is_file = GetFileType(handle) == FILE_TYPE_DISK &&
                 GetFileInformationByHandleEx(handle, FileStandardInfo, &facts, sizeof facts);
  if (!is_file || facts.Directory) {
    CloseHandle(handle);
    return unreadable(message, is_file ? "it is a directory" : "it is not a regular file");
  }
  *file = (system_file)handle;
  *bytes = (uint64_t)facts.EndOfFile.QuadPart;
  return CASTIRON_OK;
}

castiron_status system_read(system_file file, char *into, uint64_t offset, uint64_t bytes,
                            castiron_message *message) {
  HANDLE arrived = CreateEventW(NULL, TRUE, FALSE, NULL);
  DWORD error = arrived ? 0 : GetLastError();
  for (uint64_t done = 0; !error && done < bytes;) {
    uint64_t at = offset + done;
    OVERLAPPED request = {.Offset = (DWORD)at, .OffsetHigh = (DWORD)(at >> 32), .hEvent = arrived};
    DWORD wanted = (DWORD)least(bytes - done, 1 << 30), got = 0;
    bool started = ReadFile((HANDLE)file, into + done, wanted, NULL, &request) ||
                   GetLastError() == ERROR_IO_PENDING;
    bool finished = started && GetOverlappedResult((HANDLE)file, &request, &got, TRUE);
    error = !finished ? GetLastError() : got == 0 ? ERROR_HANDLE_EOF : 0;
    done += got;
  }
  if (arrived) CloseHandle(arrived);
  if (error == ERROR_HANDLE_EOF) return unreadable(message, "it shrank while it was being read");
  return error ? cannot_read(message, error) : CASTIRON_OK;
}

castiron_status system_map_file(region *memory, system_file file, uint64_t bytes,
                                castiron_message *message) {
  HANDLE mapping = CreateFileMappingW((HANDLE)file, NULL, PAGE_READONLY, 0, 0, NULL);
  char *start = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, bytes) : NULL;
  DWORD error = GetLastError();
  if (mapping) CloseHandle(mapping);
  if (!start) return cannot_read(message, error);
  *memory = (region){start, bytes};
  return CASTIRON_OK;
}

void system_close(system_file file) { CloseHandle((HANDLE)file); }

// ---- Libraries

// A bare name is never looked for in the current directory.
void *system_open_library(const char *path, const char **why) {
  bool is_bare = !strpbrk(path, "/\\");
  wchar_t *wide = is_bare ? wide_text(path) : wide_path(path);
  DWORD places =
      LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | (is_bare ? 0 : LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR);
  HMODULE library = wide ? LoadLibraryExW(wide, NULL, places) : NULL;
  if (!library) {
    *why = GetLastError() == ERROR_MOD_NOT_FOUND ? "its DLL, or one that it needs, was not found"
                                                 : "its DLL cannot be loaded";
  }
  free(wide);
  return library;
}

void *system_find_symbol(void *library, const char *name) {
  return (void *)(uintptr_t)GetProcAddress(library, name);
}

// ---- Threads

static DWORD WINAPI run_thread(void *argument) {
  system_thread *thread = argument;
  thread->body(thread->argument);
  return 0;
}

bool system_start_thread(system_thread *thread, void (*body)(void *), void *argument) {
  *thread = (system_thread){.body = body, .argument = argument};
  thread->handle = (uintptr_t)CreateThread(NULL, WORKER_STACK, run_thread, thread,
                                           STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  return thread->handle != 0;
}

void system_join_thread(system_thread *thread) {
  WaitForSingleObject((HANDLE)thread->handle, INFINITE);
  CloseHandle((HANDLE)thread->handle);
}

void system_yield(void) { SwitchToThread(); }

void system_sleep(_Atomic uint32_t *word, uint32_t expected) {
  WaitOnAddress((void *)word, &expected, sizeof expected, INFINITE);
}

void system_wake_all(_Atomic uint32_t *word) { WakeByAddressAll((void *)word); }

uint32_t system_fork_count(void) { return 0; }

uint64_t system_nanoseconds(void) {
  LARGE_INTEGER now, frequency;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&frequency);
  uint64_t ticks = (uint64_t)now.QuadPart, each_second = (uint64_t)frequency.QuadPart;
  return ticks / each_second * 1000000000 + ticks % each_second * 1000000000 / each_second;
}

uint64_t system_coarse_nanoseconds(void) { return GetTickCount64() * 1000000; }

// ---- The machine

// Processors come in groups of up to 64. Before Windows 11, and if it has an affinity mask, a
// process runs in only one.
static bool may_run_on(const GROUP_AFFINITY *core) {
  USHORT groups[64], count = ARRAYSIZE(groups);
  if (!GetProcessGroupAffinity(GetCurrentProcess(), &count, groups)) groups[0] = 0, count = 1;
  DWORD_PTR allowed, all;
  if (count > 1 || !GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) || !allowed) {
    allowed = ~(DWORD_PTR)0;
  }
  while (count > 0 && groups[count - 1] != core->Group) count--;
  return count > 0 && (core->Mask & allowed);
}

// Of a hybrid CPU's cores, those of the slowest class are left out: each step would wait for them.
static uint32_t physical_cores(void) {
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, NULL, &bytes);
  void *list = malloc(bytes);
  if (!list || !GetLogicalProcessorInformationEx(RelationProcessorCore, list, &bytes)) bytes = 0;
  uint32_t cores = 0, slowest = 0, slowest_class = UINT32_MAX;
  for (DWORD at = 0; at < bytes;) {
    const SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *core = (void *)((char *)list + at);
    at += core->Size;
    if (!may_run_on(core->Processor.GroupMask)) continue;
    uint32_t class = core->Processor.EfficiencyClass;
    if (class < slowest_class) slowest_class = class, slowest = 0;
    slowest += class == slowest_class;
    cores++;
  }
  free(list);
  return cores > slowest ? cores - slowest : cores;
}

// In whole cores, rounded down since a spinning worker uses up the job's share too.
static uint64_t job_cores(void) {
  enum { ALL_CPUS = 10000 };
  JOBOBJECT_CPU_RATE_CONTROL_INFORMATION job;
  if (!QueryInformationJobObject(NULL, JobObjectCpuRateControlInformation, &job, sizeof job,
                                 NULL) ||
      !(job.ControlFlags & JOB_OBJECT_CPU_RATE_CONTROL_ENABLE)) {
    return UINT64_MAX;
  }
  uint64_t rate = job.ControlFlags & JOB_OBJECT_CPU_RATE_CONTROL_MIN_MAX_RATE ? HIWORD(job.CpuRate)
                  : job.ControlFlags & JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP   ? job.CpuRate
                                                                              : ALL_CPUS;
  return rate * GetActiveProcessorCount(ALL_PROCESSOR_GROUPS) / ALL_CPUS;
}

uint32_t system_usable_cores(const char *root) {
  (void)root;
  uint64_t cores = least(physical_cores(), job_cores());
  return cores > 0 ? (uint32_t)cores : 1;
}

uint64_t system_usable_memory(const char *root) {
  (void)root;
  MEMORYSTATUSEX machine = {.dwLength = sizeof machine};
  uint64_t most = GlobalMemoryStatusEx(&machine) ? machine.ullTotalPageFile : UINT64_MAX;
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION job;
  if (QueryInformationJobObject(NULL, JobObjectExtendedLimitInformation, &job, sizeof job, NULL)) {
    DWORD limits = job.BasicLimitInformation.LimitFlags;
    if (limits & JOB_OBJECT_LIMIT_PROCESS_MEMORY) most = least(most, job.ProcessMemoryLimit);
    if (limits & JOB_OBJECT_LIMIT_JOB_MEMORY) most = least(most, job.JobMemoryLimit);
  }
  return most;
}

// Windows 10 lacks the function, and has no optional registers: XCR0 tells all.
bool system_allow_amx(void) {
  enum { TILE_CONFIG_AND_DATA = 0x60000 };
  typedef BOOL WINAPI enabler(DWORD64);
  HMODULE kernel = GetModuleHandleW(L"kernel32.dll");
  uintptr_t enable = (uintptr_t)GetProcAddress(kernel, "EnableProcessOptionalXStateFeatures");
  return !enable || ((enabler *)enable)(TILE_CONFIG_AND_DATA);
}

#endif
