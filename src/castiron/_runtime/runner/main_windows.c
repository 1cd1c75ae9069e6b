// Starts a program on Windows with no C library but the system's. `main` gets UTF-8.
#include "host.h"

#ifdef _WIN32

#include <corecrt_startup.h>

#include "../windows_text.h"

int main(int argc, char **argv);

// clang has `main` call this, to run constructors. There are none.
void __main(void) {}

void mainCRTStartup(void) {
  _set_app_type(_crt_console_app);
  if (_configure_wide_argv(_crt_argv_unexpanded_arguments) != 0) exit(EXIT_FAILURE);
  char **arguments = calloc((size_t)__argc + 1, sizeof *arguments);
  for (int i = 0; i < __argc; i++) {
    if (!arguments || !(arguments[i] = narrow_text(__wargv[i]))) exit(EXIT_FAILURE);
  }
  exit(main(__argc, arguments));
}

#endif
