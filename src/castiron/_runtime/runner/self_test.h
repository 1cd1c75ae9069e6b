// Checks a program against the record that `_verify/self_test.py` writes; docs/file-format.md
// gives its layout.
#pragma once

#include <stdbool.h>

#include "castiron.h"

// Tries `count` methods from `first`, and prints what it finds.
bool self_test_run(castiron_program *program, uint32_t first, uint32_t count);
