// castiron as a backend of ExecuTorch's runtime. Linking this file in registers it.
//
// A delegate's data is a whole `.iron` file. Each of its ports is dense, and has the tensor's axes
// in the order in which they lie in memory. The attachment "dim_orders" lists those, port by port.
//
// With ET_USE_THREADPOOL it runs on ExecuTorch's threads, and otherwise on its own.
#include <castiron.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/kernel/thread_parallel_interface.h>

namespace {

using namespace executorch::runtime;
using executorch::aten::SizesType;
using executorch::aten::Tensor;

struct Delegate {
  castiron_program *program;
  const uint8_t *dim_orders;
  castiron_tensor *tensors;  // one for each port
  int64_t *shapes;           // one size for each of `dim_orders`
};

Error failed(castiron_status status, [[maybe_unused]] const castiron_message &message) {
  ET_LOG(Error, "castiron: %s", message.text);
  switch (status) {
    case CASTIRON_NEWER:
    case CASTIRON_WRONG_CPU:
      return Error::DelegateInvalidCompatibility;
    case CASTIRON_NO_MEMORY:
      return Error::DelegateMemoryAllocationFailed;
    case CASTIRON_BAD_INPUT:
    case CASTIRON_FAULT:
      return Error::InvalidArgument;
    default:
      return Error::InvalidProgram;
  }
}

castiron_options options_for_threads() {
  castiron_options options{};
  options.size = sizeof options;
#ifdef ET_USE_THREADPOOL
  options.threads = static_cast<uint64_t>(executorch::extension::get_thread_count());
  options.parallel_for = [](void *, void (*work)(void *, uint32_t), void *argument,
                            uint32_t workers) {
    executorch::extension::parallel_for(0, workers, 1, [&](int64_t worker, int64_t end) {
      for (; worker < end; worker++) work(argument, static_cast<uint32_t>(worker));
    });
  };
#endif
  return options;
}

uint32_t port_count(const castiron_program *program) {
  const castiron_method *method = castiron_get_method(program, 0);
  return method->input_count + method->output_count;
}

// Null if the file was not made by the partitioner, or if memory runs out.
Delegate *make_delegate(castiron_program *program, MemoryAllocator &memory) {
  uint64_t count = 0, axes = 0;
  auto *orders =
      static_cast<const uint8_t *>(castiron_get_attachment(program, "dim_orders", &count));
  for (uint32_t port = 0; port < port_count(program); port++) {
    uint32_t rank = castiron_get_port(program, 0, port)->rank;
    if (!orders || rank > kTensorDimensionLimit || axes + rank > count) return nullptr;
    for (uint64_t end = axes + rank; axes < end; axes++) {
      if (orders[axes] >= rank) return nullptr;
    }
  }
  auto *delegate = memory.allocateInstance<Delegate>();
  auto *tensors = memory.allocateList<castiron_tensor>(port_count(program));
  auto *shapes = memory.allocateList<int64_t>(axes + 1);
  if (!delegate || !tensors || !shapes) return nullptr;
  *delegate = {program, orders, tensors, shapes};
  for (uint32_t port = 0; port < port_count(program); port++) {
    tensors[port] = {nullptr, 0, shapes};
    shapes += castiron_get_port(program, 0, port)->rank;
  }
  return delegate;
}

const uint8_t *order_of(const Delegate &delegate, uint32_t port) {
  return delegate.dim_orders + (delegate.tensors[port].shape - delegate.shapes);
}

// Points a port at a tensor, if that is dense in the port's order.
bool attach(Delegate &delegate, uint32_t port, const Tensor &tensor) {
  const castiron_port *wanted = castiron_get_port(delegate.program, 0, port);
  if (tensor.dim() != wanted->rank || tensor.element_size() != wanted->element_bytes) return false;
  castiron_tensor &ours = delegate.tensors[port];
  ours.data = tensor.mutable_data_ptr();
  ours.bytes = tensor.nbytes();
  int64_t stride = 1;
  for (uint32_t place = wanted->rank; place--;) {
    uint8_t axis = order_of(delegate, port)[place];
    ours.shape[place] = tensor.size(axis);
    if (ours.bytes && tensor.size(axis) > 1 && tensor.strides()[axis] != stride) return false;
    stride *= tensor.size(axis);
  }
  return true;
}

Error resize(const Delegate &delegate, uint32_t port, Tensor &tensor) {
  uint32_t rank = castiron_get_port(delegate.program, 0, port)->rank;
  SizesType sizes[kTensorDimensionLimit] = {};
  for (uint32_t place = 0; place < rank; place++) {
    int64_t size = delegate.tensors[port].shape[place];
    sizes[order_of(delegate, port)[place]] = static_cast<SizesType>(size);
  }
  return resize_tensor(tensor, {sizes, rank});
}

class CastironBackend final : public BackendInterface {
 public:
  bool is_available() const override { return true; }

  Result<DelegateHandle *> init(BackendInitContext &context, FreeableBuffer *file,
                                ArrayRef<CompileSpec>) const override {
    castiron_options options = options_for_threads();
    castiron_program *program = nullptr;
    castiron_message message;
    if (auto status =
            castiron_load_memory(file->data(), file->size(), &options, &program, &message)) {
      return failed(status, message);
    }
    if (reinterpret_cast<uintptr_t>(file->data()) % 64) file->Free();  // it has been copied
    if (Delegate *delegate = make_delegate(program, *context.get_runtime_allocator())) {
      return delegate;
    }
    castiron_free(program);
    ET_LOG(Error, "castiron: the delegate is not from CastironPartitioner, or memory ran out");
    return Error::InvalidProgram;
  }

  Error execute(BackendExecutionContext &, DelegateHandle *handle,
                Span<EValue *> args) const override {
    Delegate &delegate = *static_cast<Delegate *>(handle);
    uint32_t inputs = castiron_get_method(delegate.program, 0)->input_count;
    uint32_t ports = port_count(delegate.program);
    ET_CHECK_OR_RETURN_ERROR(args.size() == ports, InvalidArgument, "castiron: wrong arguments");
    castiron_call call = {};
    call.size = sizeof call;
    call.tensor_count = ports;
    call.tensors = delegate.tensors;
    castiron_message message;
    for (uint32_t port = 0; port < ports; port++) {
      ET_CHECK_OR_RETURN_ERROR(args[port]->isTensor(), InvalidType, "castiron: needs tensors");
      Tensor &tensor = args[port]->toTensor();
      if (port == inputs) {
        if (auto status = castiron_bind(delegate.program, &call, &message)) {
          return failed(status, message);
        }
      }
      if (port >= inputs) ET_CHECK_OK_OR_RETURN_ERROR(resize(delegate, port, tensor));
      ET_CHECK_OR_RETURN_ERROR(attach(delegate, port, tensor), InvalidArgument,
                               "castiron: tensor %u is not laid out as it was exported", port);
    }
    castiron_status status = castiron_run(delegate.program, &call, &message);
    return status ? failed(status, message) : Error::Ok;
  }

  void destroy(DelegateHandle *handle) const override {
    if (handle) castiron_free(static_cast<Delegate *>(handle)->program);
  }
};

CastironBackend backend;
[[maybe_unused]] const Error registered = register_backend({"CastironBackend", &backend});

}  // namespace
