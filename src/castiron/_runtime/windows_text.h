// Windows takes text as UTF-16, and castiron as UTF-8. Each result here is for the caller to free.
#pragma once

#define WIN32_LEAN_AND_MEAN
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>

static inline wchar_t *wide_allocate(size_t length) {
  wchar_t *wide = calloc(length, sizeof *wide);
  if (!wide) SetLastError(ERROR_NOT_ENOUGH_MEMORY);
  return wide;
}

// What is not UTF-8 is read in the system's code page, which is how `main` gets its arguments.
static inline wchar_t *wide_text(const char *text) {
  bool is_utf8 = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, NULL, 0) > 0;
  UINT page = is_utf8 ? CP_UTF8 : CP_ACP;
  int length = MultiByteToWideChar(page, 0, text, -1, NULL, 0);
  wchar_t *wide = wide_allocate((size_t)length + 1);
  if (wide) MultiByteToWideChar(page, 0, text, -1, wide, length);
  return wide;
}

// Absolute, and marked with \\?\ if it would otherwise be too long. NULL sets the last error.
static inline wchar_t *wide_path(const char *path) {
  enum { MARK = 6 };  // the longer mark, \\?\UNC, takes the place of one backslash
  wchar_t *given = wide_text(path);
  DWORD room = given ? GetFullPathNameW(given, 0, NULL, NULL) : 0;
  wchar_t *full = room ? wide_allocate(room + MARK) : NULL;
  DWORD length = full ? GetFullPathNameW(given, room, full, NULL) : 0;
  free(given);
  if (length < MAX_PATH || length >= room) return full;
  bool is_shared = full[1] == L'\\';
  if (is_shared && (full[2] == L'?' || full[2] == L'.')) return full;
  const wchar_t *mark = is_shared ? L"\\\\?\\UNC" : L"\\\\?\\";
  memmove(full + wcslen(mark), full + is_shared, (length + 1 - is_shared) * sizeof *full);
  return memcpy(full, mark, wcslen(mark) * sizeof *full);
}

static inline char *narrow_text(const wchar_t *wide) {
  int bytes = WideCharToMultiByte(CP_UTF8, 0, wide, -1, NULL, 0, NULL, NULL);
  char *text = calloc((size_t)bytes + 1, 1);
  if (text) WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, bytes, NULL, NULL);
  return text;
}
