#include "gpu_ports.h"

#include <string.h>

enum { KERNEL_ALIGNMENT = 16, PINNED_ALIGNMENT = 256 };

// A port in a walk over all of them.
typedef struct {
  uint32_t index;
  const int64_t *shape;
  uint64_t bytes;
  void *data;  // the caller's
  bool is_input, is_result, is_on_device;
} port_walk;

// Moves to the next port, or from a zeroed struct to the first. Returns false past the last.
static bool advance(const gpu_ports *ports, port_walk *at) {
  uint32_t index = at->shape ? at->index + 1 : 0;
  if (index >= ports->call->tensor_count) return false;
  const castiron_port *port = &ports->ports[index];
  const int64_t *shape = at->shape ? at->shape + port[-1].rank : ports->sizes;
  bool is_input = index < ports->input_count;
  *at = (port_walk){index,
                    shape,
                    port_bytes(port, shape),
                    ports->call->tensors[index].data,
                    is_input,
                    !is_input || port->written,
                    ports->call->on_device && ports->call->on_device[index]};
  return true;
}

static uint64_t pinned_room(uint64_t bytes) {
  return (bytes + PINNED_ALIGNMENT - 1) / PINNED_ALIGNMENT * PINNED_ALIGNMENT;
}

static bool is_host_input(const port_walk *at) { return at->is_input && !at->is_on_device; }
static bool is_host_result(const port_walk *at) { return at->is_result && !at->is_on_device; }

static uint64_t pinned_total(const gpu_ports *ports, bool (*counts)(const port_walk *)) {
  uint64_t total = 0;
  for (port_walk at = {0}; advance(ports, &at);) total += counts(&at) ? pinned_room(at.bytes) : 0;
  return total;
}

// A kernel that met a wrong address would ruin the context for the whole process.
static castiron_status check_device(const gpu_program *gpu, const gpu_ports *ports,
                                    const port_walk *at, castiron_message *message) {
  const gpu_device *device = gpu->device;
  int ordinal = -1;
  cuda_result result =
      device->cuPointerGetAttribute(&ordinal, CUDA_POINTER_DEVICE_ORDINAL, (uintptr_t)at->data);
  if (result == CUDA_OK && ordinal == device->ordinal) return CASTIRON_OK;
  if (result != CUDA_OK && result != CUDA_INVALID_VALUE) {
    return gpu_check(device, result, "cuPointerGetAttribute", message);
  }
  fail(message, CASTIRON_BAD_INPUT, "%s '%s' must be on GPU %d, where the program is; it is ",
       at->is_input ? "input" : "output", ports->ports[at->index].name, device->ordinal);
  if (result == CUDA_OK && ordinal >= 0) {
    message_append(message, "on GPU %d", ordinal);
  } else {
    message_append(message, "not in a GPU's memory");
  }
  return CASTIRON_BAD_INPUT;
}

// A buffer that has had to grow gets room to spare, if there is any.
static castiron_status reserve_staged(gpu_program *gpu, gpu_buffer *buffer, uint64_t bytes,
                                      castiron_message *message) {
  if (buffer->start && bytes <= buffer->bytes) return CASTIRON_OK;
  uint64_t roomy = buffer->bytes + buffer->bytes / 2;
  if (buffer->start && gpu->is_busy) TRY(gpu_program_wait(gpu, message));
  gpu_release(gpu->device, buffer);
  if (roomy > bytes && gpu_allocate(gpu->device, buffer, roomy, "", NULL) == CASTIRON_OK) {
    return CASTIRON_OK;
  }
  return gpu_allocate(gpu->device, buffer, bytes, "an input or output", message);
}

static castiron_status place(gpu_program *gpu, const gpu_ports *ports, castiron_message *message) {
  for (port_walk at = {0}; advance(ports, &at);) {
    if (at.is_on_device && at.bytes > 0) {
      TRY(check_device(gpu, ports, &at, message));
      ports->addresses[at.index] = at.data;
      if ((uintptr_t)at.data % KERNEL_ALIGNMENT == 0) continue;
    }
    TRY(reserve_staged(gpu, &gpu->staged[at.index], at.bytes, message));
    ports->addresses[at.index] = gpu_pointer(gpu->staged[at.index].start);
  }
  return CASTIRON_OK;
}

castiron_status gpu_ports_send(gpu_program *gpu, const gpu_ports *ports,
                               castiron_message *message) {
  TRY(place(gpu, ports, message));
  uint64_t total = pinned_total(ports, is_host_input), offset = 0;
  if (total > 0 && gpu->pinned_is_in_use) TRY(gpu_program_wait(gpu, message));
  TRY(gpu_program_reserve_pinned(gpu, total, message));
  for (port_walk at = {0}; advance(ports, &at) && at.is_input;) {
    cuda_address address = (uintptr_t)ports->addresses[at.index];
    if (!at.is_on_device) {
      TRY(gpu_program_upload(gpu, address, at.data, at.bytes, offset, message));
      offset += pinned_room(at.bytes);
    } else if (at.bytes > 0 && address != (uintptr_t)at.data) {
      TRY(CUDA(gpu->device, message, cuMemcpyDtoDAsync_v2, address, (uintptr_t)at.data, at.bytes,
               gpu->stream));
    }
  }
  return CASTIRON_OK;
}

castiron_status gpu_ports_fetch(gpu_program *gpu, const gpu_ports *ports, bool *are_pinned,
                                castiron_message *message) {
  uint64_t total = pinned_total(ports, is_host_result), offset = 0;
  *are_pinned = total > 0;
  TRY(gpu_program_reserve_pinned(gpu, total, message));
  for (port_walk at = {0}; advance(ports, &at);) {
    cuda_address address = (uintptr_t)ports->addresses[at.index];
    if (!at.is_result || at.bytes == 0) continue;
    if (!at.is_on_device) {
      TRY(CUDA(gpu->device, message, cuMemcpyDtoHAsync_v2, gpu->pinned + offset, address, at.bytes,
               gpu->stream));
      offset += pinned_room(at.bytes);
    } else if (address != (uintptr_t)at.data) {
      TRY(CUDA(gpu->device, message, cuMemcpyDtoDAsync_v2, (uintptr_t)at.data, address, at.bytes,
               gpu->stream));
    }
  }
  return CASTIRON_OK;
}

void gpu_ports_deliver(gpu_program *gpu, const gpu_ports *ports) {
  uint64_t offset = 0;
  for (port_walk at = {0}; advance(ports, &at);) {
    if (!is_host_result(&at) || at.bytes == 0) continue;
    memcpy(at.data, gpu->pinned + offset, at.bytes);
    offset += pinned_room(at.bytes);
  }
}
