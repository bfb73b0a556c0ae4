// A convolution's Geometry, with the tensors that it borrows from.
#pragma once

#include "common/derived.h"
#include "continuous_conv/kernels.h"
#include "continuous_conv/ops.h"

namespace torch_ops::continuous_conv {

class OwnedGeometry {
 public:
  // The edges by output point, for kernels that compute in `real`.
  OwnedGeometry(const Convolution& c, FilterOptions options, at::ScalarType real);

  // The same with a basis, [E, K], in such a type.
  OwnedGeometry(const Tensor& basis, const Tensor& index, const Tensor& row_splits, int64_t columns,
                bool spare);

  // From here on the view has the edges by input point.
  void invert();

  // Prepares the view for a plan. Returns the order in which to visit its rows, or null.
  const int32_t* follow(const SweepPlan& plan, bool sums_over_rows);

  Geometry view{};

 private:
  const void* borrow(const Tensor& tensor);
  void point_at_positions();
  const int32_t* order_in_space();

  at::ScalarType real_;
  Tensor index_;
  Tensor row_splits_;
  Tensor row_positions_;
  Tensor column_positions_;
  Tensor displacements_;  // defined if the positions are wider than `real`, or in several boxes
  bool is_inverted_ = false;
  std::vector<Tensor> owned_;
  std::vector<std::shared_ptr<Derived>> orders_;  // no other thread gets them while they are held
};

}  // namespace torch_ops::continuous_conv
