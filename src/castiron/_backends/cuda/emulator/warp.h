#pragma once

#include "block.h"

// Turns the operands that all lanes have left in `block` into their results.
void compute_collective(emulated_block *block, emulated_collective collective);
