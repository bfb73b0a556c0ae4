// Each derivative is an operator of this family again, so they hold to any order.
#include "common/autograd.h"

#include <ATen/ops/arange.h>

#include "integral_image/ops.h"

namespace torch_ops::integral_image {
namespace {

bool table_saves(const Call& call, std::string_view name) {
  return name == "image" && call["squared"].toBool();
}

// A pixel reaches the entries below and right of it: the same sums, from the opposite corner.
void table_backward(Backward& b) {
  const at::ScalarType type = b.shape("image").options.dtype().toScalarType();
  Tensor grad = b["pad"].toBool() ? b.grads[0].slice(-2, 1).slice(-1, 1) : b.grads[0];
  // The gradient of box sums cancels outside the boxes, so it is summed as widely as the table.
  const at::ScalarType wide = at::promote_types(type, grad.scalar_type());
  grad = call::integral_image(grad.flip({-2, -1}), wide, false, false);
  b.add("image", b["squared"].toBool() ? 2 * grad.flip({-2, -1}) * b.tensor("image")
                                       : grad.to(type).flip({-2, -1}));
}

void table_forward(Forward& f) {
  if (!f["squared"].toBool()) return linear_forward(f);
  const Tensor terms = 2 * f.tangent("image").to(f.results[0].scalar_type()) * f.tensor("image");
  f.add(f.with("image", terms).with("squared", false).run_one());
}

bool saves_boxes(const Call& /*call*/, std::string_view name) {
  return name == "boxes";
}

void box_sum_backward(Backward& b) {
  const auto size = b.shape("table").sizes.rbegin();
  b.add("table",
        call::box_scatter(b.grads[0], b.tensor("boxes"), size[1], size[0], b["padded"].toBool()));
}

void box_scatter_backward(Backward& b) {
  b.add("sums", call::box_sum(b.grads[0], b.tensor("boxes"), false, b["padded"].toBool()));
}

// How many pixels along one axis each window holds.
Tensor window_lengths(const Tensor& like, int axis, int64_t before, int64_t after) {
  const Tensor at = at::arange(like.sym_size(axis), like.options().dtype(at::kLong));
  return (at.clamp_max(before) + at.flip(0).clamp_max(after) + 1)
      .to(accumulation_type(like.scalar_type()));
}

// A pixel lies in the windows whose centres lie in its own window, mirrored.
void window_backward(Backward& b) {
  const std::vector<int64_t> r = b["reach"].toIntVector();
  Tensor grad = b.grads[0];
  if (b["mean"].toBool()) {
    grad = grad / (window_lengths(grad, -2, r[0], r[1]).unsqueeze(1) *
                   window_lengths(grad, -1, r[2], r[3]));
  }
  b.add("image", call::window_sum(grad, {r[1], r[0], r[3], r[2]}, false));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  const auto saves_nothing = [](const Call&, std::string_view) { return false; };
  impl_autograd(library, "integral_image", {table_saves, table_backward, table_forward});
  impl_autograd(library, "box_sum", {saves_boxes, box_sum_backward, linear_forward});
  impl_autograd(library, "_box_scatter", {saves_boxes, box_scatter_backward, linear_forward});
  impl_autograd(library, "_window_sum", {saves_nothing, window_backward, linear_forward});
}

}  // namespace torch_ops::integral_image
