// A call on a GPU: its beginning and end, and the functions that the model's code calls between.
//
// Where a kernel has faulted, these return CASTIRON_FAULT with `gpu->fault` set, and no message.
#pragma once

#include "gpu_ports.h"

// Gives `context` the device's memory, and the functions. Its `runtime` is the program.
void gpu_call_fill_context(const gpu_program *gpu, castiron_context *context);

// If it succeeds, the context is current until `gpu_call_end`.
castiron_status gpu_call_begin(gpu_program *gpu, const castiron_call *call, gpu_launching launching,
                               castiron_message *message);
// Starts what is left, and brings the results back. It waits only if the host needs something.
castiron_status gpu_call_finish(gpu_program *gpu, const gpu_ports *ports,
                                castiron_message *message);
// Waits for all launches so far, and looks for a fault.
castiron_status gpu_call_settle(gpu_program *gpu, castiron_message *message);
// The same, and then copies.
castiron_status gpu_call_read(gpu_program *gpu, void *to, const void *from, uint64_t bytes,
                              castiron_message *message);
// After a failure, it leaves nothing running, and the program ready for another call.
void gpu_call_end(gpu_program *gpu, castiron_status status);

// Between calls: changes part of the state, and waits.
castiron_status gpu_call_write_state(gpu_program *gpu, uint64_t offset, const void *from,
                                     uint64_t bytes, castiron_message *message);
