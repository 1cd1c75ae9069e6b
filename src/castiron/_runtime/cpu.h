// All that depends on the instruction set. It uses only the baseline, so any CPU can run it.
#pragma once

#include <stdbool.h>
#include <stdint.h>

const char *cpu_architecture(void);
// `feature` is spelled as in /proc/cpuinfo. An unknown one counts as missing. For AMX, this asks
// the system's permission.
bool cpu_has(const char *feature);
// Whether only that permission is missing.
bool cpu_is_withheld(const char *feature);

// What to give as `--target` for this CPU: what `native` would stand for here.
const char *cpu_best_target(void);

// Sets this thread to round to nearest, with no traps. Returns what `cpu_restore_floats` takes.
uint64_t cpu_set_floats(bool flush_denormals);
void cpu_restore_floats(uint64_t control);

// For the body of a spin loop.
void cpu_relax(void);
