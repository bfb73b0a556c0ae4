// Each gradient is an operator of this family again, so they hold to any order.
#include "common/autograd.h"

#include <ATen/ops/arange.h>

#include "integral_image/ops.h"

namespace torch_ops::integral_image {
namespace {

struct IntegralImage : torch::autograd::Function<IntegralImage> {
  static Tensor forward(AutogradContext* context, const Tensor& image,
                        std::optional<at::ScalarType> dtype, bool pad, bool squared) {
    const at::AutoDispatchBelowADInplaceOrView below;
    context->save_for_backward({squared ? image : Tensor()});
    context->saved_data["pad"] = pad;
    context->saved_data["type"] = image.scalar_type();
    return call::integral_image(image, dtype, pad, squared);
  }

  // A pixel reaches the entries below and right of it: the same sums, from the opposite corner.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor image = context->get_saved_variables()[0];
    const at::ScalarType type = context->saved_data["type"].toScalarType();
    Tensor grad =
        context->saved_data["pad"].toBool() ? grads[0].slice(-2, 1).slice(-1, 1) : grads[0];
    // The gradient of box sums cancels outside the boxes, so it is summed as widely as the table.
    const at::ScalarType wide = at::promote_types(type, grad.scalar_type());
    grad = call::integral_image(grad.flip({-2, -1}), wide, false, false);
    grad =
        image.defined() ? (2 * grad.flip({-2, -1}) * image).to(type) : grad.to(type).flip({-2, -1});
    return {grad, {}, {}, {}};
  }
};

struct BoxSum : torch::autograd::Function<BoxSum> {
  static Tensor forward(AutogradContext* context, const Tensor& table, const Tensor& boxes,
                        bool check) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensor sums = call::box_sum(table, boxes, check);
    context->save_for_backward({boxes});
    context->saved_data["height"] = table.sym_size(-2);
    context->saved_data["width"] = table.sym_size(-1);
    return sums;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    auto& data = context->saved_data;
    return {call::box_scatter(grads[0], context->get_saved_variables()[0],
                              data["height"].toSymInt(), data["width"].toSymInt()),
            {},
            {}};
  }
};

struct BoxScatter : torch::autograd::Function<BoxScatter> {
  static Tensor forward(AutogradContext* context, const Tensor& sums, const Tensor& boxes,
                        c10::SymInt height, c10::SymInt width) {
    const at::AutoDispatchBelowADInplaceOrView below;
    context->save_for_backward({boxes});
    return call::box_scatter(sums, boxes, std::move(height), std::move(width));
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {call::box_sum(grads[0], context->get_saved_variables()[0], false), {}, {}, {}};
  }
};

// How many pixels along one axis each window holds.
Tensor window_lengths(const Tensor& like, int axis, int64_t before, int64_t after) {
  const Tensor at = at::arange(like.sym_size(axis), like.options().dtype(at::kLong));
  return (at.clamp_max(before) + at.flip(0).clamp_max(after) + 1)
      .to(accumulation_type(like.scalar_type()));
}

struct WindowSum : torch::autograd::Function<WindowSum> {
  static Tensor forward(AutogradContext* context, const Tensor& image, c10::IntArrayRef reach,
                        bool mean) {
    const at::AutoDispatchBelowADInplaceOrView below;
    context->saved_data["reach"] = reach;
    context->saved_data["mean"] = mean;
    return call::window_sum(image, reach, mean);
  }

  // A pixel lies in the windows whose centres lie in its own window, mirrored.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const std::vector<int64_t> r = context->saved_data["reach"].toIntVector();
    Tensor grad = grads[0];
    if (context->saved_data["mean"].toBool()) {
      grad = grad / (window_lengths(grad, -2, r[0], r[1]).unsqueeze(1) *
                     window_lengths(grad, -1, r[2], r[3]));
    }
    return {
        call::window_sum(grad, {r[1], r[0], r[3], r[2]}, false).to(grads[0].scalar_type()), {}, {}};
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  impl_autograd<IntegralImage>(library, "integral_image");
  impl_autograd<BoxSum>(library, "box_sum");
  impl_autograd<BoxScatter>(library, "_box_scatter");
  impl_autograd<WindowSum>(library, "_window_sum");
}

}  // namespace torch_ops::integral_image
