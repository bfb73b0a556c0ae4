// Each function of torch_ops.h, on inputs whose results are known.
#include <ATen/ATen.h>
#include <torch_ops.h>

using namespace torch_ops;

namespace {

void expect(const at::Tensor& actual, at::ArrayRef<double> expected) {
  TORCH_CHECK(actual.numel() == static_cast<int64_t>(expected.size()) &&
                  actual.flatten().to(at::kDouble).allclose(at::tensor(expected), 1e-5),
              "expected ", expected, ", got ", actual);
}

}  // namespace

int main() {
  const at::Tensor line = at::tensor({0.0F, 1.0F, 3.5F}).unsqueeze(1), values = line + 1;
  const Neighbors near = radius_search(line, line, 1.2, {.exclude_self = true});
  expect(near.index, {1, 0}), expect(near.row_splits, {0, 1, 2, 2});
  const Neighbors nearest =
      knn_search(line, line, 1, {.period = at::tensor({4.0F}), .exclude_self = true});
  expect(nearest.index, {2, 0, 0}), expect(nearest.distance, {0.25, 1, 0.25});
  expect(invert_neighbors(nearest, 3)[0], {1, 2, 0});
  expect(segment_reduce(values, at::tensor({0, 2, 3}), "mean"), {1.5, 4.5});
  expect(farthest_point_sample(line, 2, {}, 1)[0], {1, 2});
  expect(voxel_downsample(line, 2.0)[0].sum(), {4});

  // The filter is 2 d at the displacement d, which is to the nearest image.
  const at::Tensor ramp = at::tensor({-2.0F, 2.0F}).view({2, 1, 1});
  expect(continuous_conv(values, ramp, line, line, 2.0, nearest), {-4.5, -2, 1});
  expect(continuous_conv_transpose(values, ramp, line, line, 2.0, nearest), {4.5, 2, -1});
  const Neighbors roomy = radius_search(line, line, 1.2, {.exclude_self = true}, {.capacity = 5});
  expect(basis_conv(values, ramp, at::tensor({0.0F, 1.0F}).expand({5, 2}), roomy), {4, 2, 0});

  const at::Tensor image = at::arange(4.0F).view({2, 2}), table = integral_image(image);
  expect(table, {0, 1, 2, 6});
  expect(box_sum(table, at::tensor({0, 1, 2, 2}).view({1, 4})), {5});
  expect(box_filter(image, {1, 2}, "zeros"), {0, 0.5, 1, 2.5});
  expect(csr_spmv(at::tensor({0, 2}), at::tensor({0, 2}), at::ones({2}), values), {5.5});

  const at::Tensor x = at::tensor({7.0F, -1.0F, 2.0F}).unsqueeze(0);
  const auto [integers, scale, zero_point] = quantize(x, {.bits = 4});
  expect(dequantize(integers, scale, zero_point), {7, -1, 2});
  expect(quantized_inner_product(integers, integers, {.bias = at::ones({1})}), {55});
  expect(quantized_linear(x, pack_int4(integers), scale.unsqueeze(1), {}, 4), {54});
  expect(unpack_int4(pack_int4(integers), 3), {7, -1, 2});
  expect(unpack_bits(pack_bits(x, "little"), 3, "little"), {1, 0, 1});
  expect(hamming_topk(pack_bits(x), pack_bits(at::cat({-x, x})), 2)[0], {0, 3});
  expect(saturate_cast(100 * x, at::kChar), {127, -100, 127});
}
