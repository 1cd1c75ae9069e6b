// castiron-run, with options of the application's own.
//
//   cc own_runner.c -lcastiron_runner $(pkg-config --cflags --libs castiron) -o own_runner
#include <castiron.h>

int main(int argc, char **argv) {
  castiron_options options = {.size = sizeof options, .threads = 1, .map_file = 1};
  return castiron_runner_main(argc, argv, &options);
}
