// Prints the default number of threads, for the /sys under ROOT and an affinity of FIRST to LAST.
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "system.h"

static size_t first, last;

int sched_getaffinity(pid_t process, size_t bytes, cpu_set_t *allowed) {
  (void)process;
  CPU_ZERO_S(bytes, allowed);
  for (size_t cpu = first; cpu <= last; cpu++) CPU_SET_S(cpu, bytes, allowed);
  return 0;
}

int main(int argc, char **argv) {
  if (argc != 4) return 2;
  first = strtoul(argv[2], NULL, 10), last = strtoul(argv[3], NULL, 10);
  printf("%u\n", system_usable_cores(argv[1]));
}
