// Learns a convolution's filter from another's outputs, with no Python and no saved model.
#include <ATen/ATen.h>
#include <torch_ops.h>

#include <iostream>

int main(int count, char** arguments) try {
  const at::Device device(count > 1 ? arguments[1] : "cpu");
  at::manual_seed(0);
  const at::Tensor points = at::rand({500, 3}, device), features = at::randn({500, 4}, device);
  const torch_ops::Neighbors near = torch_ops::radius_search(points, points, 0.2);
  const auto convolve = [&](const at::Tensor& filters) {
    return torch_ops::continuous_conv(features, filters, points, points, 0.4, near,
                                      {.window = "poly6"});
  };

  const at::Tensor wanted = convolve(at::randn({3, 3, 3, 4, 2}, device));
  const at::Tensor filters = at::zeros({3, 3, 3, 4, 2}, device).requires_grad_();
  for (int step = 0; step < 5; ++step) {
    const at::Tensor loss = (convolve(filters) - wanted).square().mean();
    loss.backward();
    std::cout << "loss " << loss.item<float>() << '\n';
    filters.detach().sub_(filters.grad(), 0.5);
    filters.grad().zero_();
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
