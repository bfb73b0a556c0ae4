// Sums over windows, as two passes that each slide one down the rows and store the result
// transposed.
#include "common/checks.h"
#include "common/registration.h"
#include "integral_image/ops.h"

namespace torch_ops::integral_image {
namespace {

template <class Context>
void run_pass(const Context& context, const Tensor& in, const Tensor& transposed_out,
              int64_t before, int64_t after, bool mean) {
  before = std::min(before, in.size(1) - 1);
  after = std::min(after, in.size(1) - 1);
  sum_windows(context, {readable(in), writable(transposed_out).transposed(), -before,
                        before + after + 1, mean});
}

Tensor window_sum_op(const Tensor& image, c10::IntArrayRef reach, bool mean) {
  check_image(image);
  TORCH_CHECK(reach.size() == 4 && *std::min_element(reach.begin(), reach.end()) >= 0,
              "reach must be four sizes of at least 0, got ", reach);
  const at::ScalarType type = image.is_floating_point() ? image.scalar_type() : at::kFloat;
  if (image.is_meta() || image.numel() == 0)
    return new_output(image.sym_sizes(), image.options().dtype(type));

  // See WindowParams for what each device takes.
  Launcher launcher(image.device());
  const at::TensorOptions wide = image.options().dtype(accumulation_type(type));
  const Tensor in = as_batch(image.is_cpu()              ? image.to(wide).contiguous()
                             : has_unsigned_bytes(image) ? image
                                                         : image.to(type));
  const Tensor between = new_output({in.size(0), in.size(2), in.size(1)}, wide);
  const Tensor out = new_output(image.sym_sizes(), image.is_cpu() ? wide : wide.dtype(type));
  launcher([&](const auto& context) {
    run_pass(context, in, between, reach[0], reach[1], mean);
    run_pass(context, between, as_batch(out), reach[2], reach[3], mean);
  });
  return out.to(type);
}

}  // namespace

Tensor call::window_sum(const Tensor& image, c10::IntArrayRef reach, bool mean) {
  static const auto op = find_op<decltype(window_sum)>("torch_ops::_window_sum");
  return op.call(image, reach, mean);
}

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define(library, "_window_sum(Tensor image, int[] reach, bool mean) -> Tensor", &window_sum_op);
}

}  // namespace torch_ops::integral_image
