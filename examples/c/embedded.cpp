// Runs a model with static sizes in the application's own memory and threads, on inputs of zeros,
// and prints the time that each layer took.
//
//   c++ -std=c++17 -pthread embedded.cpp $(pkg-config --cflags --libs castiron) -o embedded
#include <castiron.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

namespace {

struct alignas(64) Line {
  char bytes[64];
};

std::vector<Line> allocate(uint64_t bytes) { return std::vector<Line>(bytes / sizeof(Line) + 1); }

// Stands for the application's pool. A real one keeps its threads between calls.
void parallel_for(void *, void (*work)(void *, uint32_t), void *argument, uint32_t workers) {
  std::vector<std::thread> helpers;
  for (uint32_t worker = 1; worker < workers; worker++)
    helpers.emplace_back(work, argument, worker);
  work(argument, 0);
  for (std::thread &helper : helpers) helper.join();
}

castiron_message message;

void check(castiron_status status) {
  if (status == CASTIRON_OK) return;
  std::fprintf(stderr, "%s\n", message.text);
  std::exit(1);
}

}  // namespace

int main(int argc, char **argv) {
  castiron_options options{};
  options.size = sizeof options;
  options.threads = 2;
  options.parallel_for = parallel_for;
  options.map_file = 1;
  castiron_program *program;
  check(castiron_load_file(argc > 1 ? argv[1] : "model.iron", &options, &program, &message));
  std::unique_ptr<castiron_program, decltype(&castiron_free)> owner(program, castiron_free);

  uint64_t arena_bytes = castiron_get_info(program)->arena_bytes;
  std::vector<Line> arena = allocate(arena_bytes);
  check(castiron_set_arena(program, arena.data(), arena_bytes, &message));

  std::vector<std::vector<Line>> buffers;
  std::vector<castiron_tensor> tensors;
  for (uint32_t i = 0; const castiron_port *port = castiron_get_port(program, 0, i); i++) {
    uint64_t bytes = port->element_bytes;
    for (uint32_t axis = 0; axis < port->rank; axis++) bytes *= port->dims[axis].upper;
    tensors.push_back({buffers.emplace_back(allocate(bytes)).data(), bytes, nullptr});
  }

  std::vector<uint64_t> nanoseconds(castiron_get_method(program, 0)->step_count);
  castiron_call call{};
  call.size = sizeof call;
  call.tensor_count = static_cast<uint32_t>(tensors.size());
  call.tensors = tensors.data();
  call.step_nanoseconds = nanoseconds.data();
  check(castiron_run(program, &call, &message));

  for (uint32_t step = 1; const castiron_layer *layer = castiron_get_layer(program, 0, step);
       step++) {
    std::printf("%9.1f us  %s (%s)\n", nanoseconds[step] * 1e-3, layer->module, layer->operators);
  }
}
