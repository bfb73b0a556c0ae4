// Runs the package that deploy.py compiles, on inputs of other sizes, with no Python.
#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch_ops.h>

#include <iostream>

int main(int count, char** arguments) try {
  if (count != 2) {
    std::cerr << "usage: run_package MODEL.pt2\n";
    return 2;
  }
  torch_ops::initialize();
  torch::inductor::AOTIModelPackageLoader model(arguments[1]);
  const at::Device device(model.get_metadata().at("AOTI_DEVICE_KEY"));

  at::manual_seed(0);
  for (const int64_t size : {50, 300}) {
    const at::Tensor points = at::rand({size, 3}).to(device);
    const at::Tensor picture = at::rand({8, 6, size / 10}).to(device);
    const at::Tensor scores = model.run({points, picture})[0];
    std::cout << size << " points: mean square " << scores.square().mean().item<float>() << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
