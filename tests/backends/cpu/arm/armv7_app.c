// Runs an exported model once. Each argument is a tensor's size in bytes, and then where it starts
// in a line of 64. The tensors come from stdin, and go back to stdout after the call.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net/net.h"

static net_memory memory;

int main(int argc, char **argv) {
  int count = argc / 2;
  void *at[count];
  size_t bytes[count];
  for (int i = 0; i < count; i++) {
    bytes[i] = strtoul(argv[1 + 2 * i], NULL, 10);
    at[i] = (char *)aligned_alloc(64, bytes[i] / 64 * 64 + 128) + atoi(argv[2 + 2 * i]);
    if (fread(at[i], 1, bytes[i], stdin) != bytes[i]) return 2;
  }
  memset(memory.arena, 0xFF, sizeof memory.arena);
  memset(memory.scratch, 0xFF, sizeof memory.scratch);
  const char *failure = net_forward(&memory, ARGUMENTS);
  if (failure) return fputs(failure, stderr), 1;
  for (int i = 0; i < count; i++) fwrite(at[i], 1, bytes[i], stdout);
}
