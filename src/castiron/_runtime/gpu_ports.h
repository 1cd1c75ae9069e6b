// Brings a call's tensors to where kernels can use them, and its results back.
#pragma once

#include "gpu_program.h"

// A call's tensors, each with the size that `sizes` now gives it.
typedef struct {
  const castiron_call *call;
  const castiron_port *ports;
  uint32_t input_count;
  const int64_t *sizes;
  void **addresses;  // where the model's code finds each
} gpu_ports;

// Sets `addresses`, and queues the copies of the inputs.
castiron_status gpu_ports_send(gpu_program *gpu, const gpu_ports *ports, castiron_message *message);

// Queues the copies of the outputs and written inputs. If it sets `are_pinned`, some are for the
// host: wait for the stream, and then deliver them.
castiron_status gpu_ports_fetch(gpu_program *gpu, const gpu_ports *ports, bool *are_pinned,
                                castiron_message *message);
void gpu_ports_deliver(gpu_program *gpu, const gpu_ports *ports);
