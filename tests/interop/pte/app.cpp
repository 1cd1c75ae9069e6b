// An ExecuTorch application that knows nothing of castiron.
//
// usage: app MODEL.pte ROWS... It gives the method 0, 1, 2, ... as a [ROWS, 4] matrix, and prints
// its first result.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>

int main(int argc, char **argv) {
  executorch::extension::Module module(argv[1]);
  for (int call = 2; call < argc; call++) {
    int rows = std::atoi(argv[call]);
    std::vector<float> input(rows * 4);
    std::iota(input.begin(), input.end(), 0.0f);
    auto results = module.forward(executorch::extension::from_blob(input.data(), {rows, 4}));
    if (!results.ok()) return static_cast<int>(results.error());
    const auto &output = results->at(0).toTensor();
    for (int i = 0; i < output.numel(); i++)
      std::printf("%.9g\n", output.const_data_ptr<float>()[i]);
  }
}
