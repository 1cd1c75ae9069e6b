#include "host.h"

#ifdef _WIN32

#include <errno.h>
#include <io.h>
#include <malloc.h>

#include "../windows_text.h"

void host_start(void) {}

double host_milliseconds(void) {
  LARGE_INTEGER now, frequency;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&frequency);
  return (double)now.QuadPart * 1e3 / (double)frequency.QuadPart;
}

void *host_allocate(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }

void host_free(void *memory) { _aligned_free(memory); }

// A console would read bytes in its own code page. Files and pipes get UTF-8.
void host_print(FILE *stream, const char *text) {
  int descriptor = _fileno(stream);
  HANDLE console = descriptor < 0 ? NULL : (HANDLE)_get_osfhandle(descriptor);
  DWORD mode, written;
  wchar_t *wide = GetConsoleMode(console, &mode) ? wide_text(text) : NULL;
  if (!wide || fflush(stream) != 0 ||
      !WriteConsoleW(console, wide, (DWORD)wcslen(wide), &written, NULL)) {
    fputs(text, stream);
  }
  free(wide);
}

FILE *host_open(const char *path, const char *mode) {
  wchar_t *name = wide_path(path), *letters = wide_text(mode);
  errno = ENOENT;
  FILE *stream = name && letters ? _wfopen(name, letters) : NULL;
  int error = !stream && host_is_directory(path) ? EISDIR : errno;
  free(name);
  free(letters);
  errno = error;
  return stream;
}

bool host_is_directory(const char *path) {
  wchar_t *name = host_is_special(path) ? NULL : wide_path(path);
  DWORD attributes = name ? GetFileAttributesW(name) : INVALID_FILE_ATTRIBUTES;
  free(name);
  return attributes != INVALID_FILE_ATTRIBUTES && (attributes & FILE_ATTRIBUTE_DIRECTORY);
}

// In full, NUL is \\.\NUL, and a pipe is \\.\pipe\NAME. Opening a pipe to ask would use it up.
bool host_is_special(const char *path) {
  wchar_t *name = wide_path(path);
  bool is_special = name && wcsncmp(name, L"\\\\.\\", 4) == 0;
  free(name);
  return is_special;
}

// With no right to its contents, so that no other program is in the way.
static HANDLE open_for_facts(const char *path) {
  wchar_t *name = host_is_special(path) ? NULL : wide_path(path);
  DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
  HANDLE file =
      name ? CreateFileW(name, 0, sharing, NULL, OPEN_EXISTING, 0, NULL) : INVALID_HANDLE_VALUE;
  free(name);
  return file;
}

static bool read_facts(const char *path, BY_HANDLE_FILE_INFORMATION *facts) {
  HANDLE file = open_for_facts(path);
  if (file == INVALID_HANDLE_VALUE) return false;
  bool is_read = GetFileInformationByHandle(file, facts);
  CloseHandle(file);
  return is_read;
}

bool host_is_same_file(const char *a, const char *b) {
  BY_HANDLE_FILE_INFORMATION first, second;
  return read_facts(a, &first) && read_facts(b, &second) &&
         first.dwVolumeSerialNumber == second.dwVolumeSerialNumber &&
         first.nFileIndexHigh == second.nFileIndexHigh &&
         first.nFileIndexLow == second.nFileIndexLow;
}

FILE *host_open_redirection(const char *path) {
  (void)path;
  return NULL;
}

void host_follow_links(const char *path, char target[HOST_PATH_BYTES]) {
  wchar_t name[HOST_PATH_BYTES];
  char *real = NULL;
  HANDLE file = open_for_facts(path);
  if (file != INVALID_HANDLE_VALUE) {
    DWORD length = GetFinalPathNameByHandleW(file, name, ARRAYSIZE(name), 0);
    if (length > 0 && length < ARRAYSIZE(name)) real = narrow_text(name);
    CloseHandle(file);
  }
  snprintf(target, HOST_PATH_BYTES, "%s", real ? real : path);
  free(real);
}

// A new file has those of its folder.
void host_copy_permissions(const char *from, FILE *to) { (void)from, (void)to; }

bool host_sync(FILE *stream) { return _commit(_fileno(stream)) == 0; }

// A virus scanner may hold either file for a moment.
bool host_replace(const char *from, const char *to) {
  enum { TRIES = 10, PAUSE_MS = 50 };
  wchar_t *source = wide_path(from), *target = wide_path(to);
  bool moved = false;
  for (int i = 0; source && target && i < TRIES && !moved; i++) {
    if (i > 0) Sleep(PAUSE_MS);
    moved = MoveFileExW(source, target, MOVEFILE_REPLACE_EXISTING);
  }
  bool is_read_only = target && (GetFileAttributesW(target) & FILE_ATTRIBUTE_READONLY);
  free(source);
  free(target);
  errno = is_read_only ? EACCES : EBUSY;
  return moved;
}

void host_remove(const char *path) {
  wchar_t *name = wide_path(path);
  if (name) DeleteFileW(name);
  free(name);
}

#endif
