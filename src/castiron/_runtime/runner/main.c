#include "castiron.h"

int main(int argc, char **argv) { return castiron_runner_main(argc, argv, NULL); }
