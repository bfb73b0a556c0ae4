// Loads a model that deploy.py has scripted, and trains it for a few steps, with no Python.
#include <torch/script.h>
#include <torch_ops.h>

#include <iostream>

int main(int count, char** arguments) try {
  if (count < 2 || count > 3) {
    std::cerr << "usage: run_script MODEL [cpu|cuda]\n";
    return 2;
  }
  torch_ops::initialize();
  const torch::Device device(count == 3 ? arguments[2] : "cpu");
  torch::jit::Module model = torch::jit::load(arguments[1], device);

  torch::manual_seed(0);
  const torch::Tensor points = torch::rand({300, 3}, device);
  const torch::Tensor picture = torch::rand({8, 6, 7}, device);
  for (int step = 0; step < 5; ++step) {
    const torch::Tensor loss = model.forward({points, picture}).toTensor().square().mean();
    loss.backward();
    std::cout << "loss " << loss.item<float>() << '\n';
    const torch::NoGradGuard no_grad;
    for (const torch::Tensor& parameter : model.parameters()) {
      parameter.sub_(parameter.grad(), 0.1);
      parameter.grad().zero_();
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
