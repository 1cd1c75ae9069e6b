// Comes before each of the runtime's C tests, which are written for POSIX.
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "runner/host.h"

#define aligned_alloc(alignment, bytes) _aligned_malloc(bytes, alignment)
#define malloc(bytes) _aligned_malloc(bytes, 16)
#define free _aligned_free
#define fopen host_open
