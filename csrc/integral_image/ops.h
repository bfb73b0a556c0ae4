// The family's operators as dispatcher calls, and what their host code shares.
#pragma once

#include <array>

#include "common/host.h"
#include "integral_image/kernels.h"

namespace torch_ops::integral_image {

inline constexpr std::array kTableTypes = {at::kInt, at::kLong, at::kFloat, at::kDouble};

// An image has at least two axes, and a type that the family takes.
void check_image(const Tensor& image);

inline bool has_unsigned_bytes(const Tensor& image) {
  return image.scalar_type() == at::kByte || image.scalar_type() == at::kBool;
}

// [..., H, W] as [batch, H, W]; a view where the strides allow.
Tensor as_batch(const Tensor& images);

// These borrow from a tensor of three axes.
Images<const void*> readable(const Tensor& batch);
Images<void*> writable(const Tensor& batch);

namespace call {

Tensor integral_image(const Tensor& image, std::optional<at::ScalarType> dtype, bool pad,
                      bool squared);

// box_scatter is the adjoint of box_sum.
Tensor box_sum(const Tensor& table, const Tensor& boxes, bool check, bool padded);
Tensor box_scatter(const Tensor& sums, const Tensor& boxes, c10::SymInt height, c10::SymInt width,
                   bool padded);

// Sums or means over a window that reaches so many pixels up, down, left and right.
Tensor window_sum(const Tensor& image, c10::IntArrayRef reach, bool mean);

}  // namespace call
}  // namespace torch_ops::integral_image
