#include "neighbors/space.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

#include "segments/ops.h"

namespace torch_ops::neighbors {

int check_dimensions(Arg positions, const char* count) {
  for (int dimensions = 3; positions.tensor.dim() == 2 && dimensions > 0; --dimensions) {
    if (positions.tensor.sym_size(1) == dimensions) return dimensions;
  }
  TORCH_CHECK(false, positions.name, " must have shape [", count, ", 3], [", count, ", 2] or [",
              count, ", 1], got invalid shape ", positions.tensor.sym_sizes());
}

Tensor with_three_axes(const Tensor& tensor, double value) {
  if (tensor.sym_size(-1) == 3) return tensor;
  return at::constant_pad_nd_symint(tensor, {0, 3 - tensor.sym_size(-1)}, value);
}

OptionalTensor full_period(const OptionalTensor& period, int dimensions, Arg like,
                           at::ScalarType type) {
  if (!period) return std::nullopt;
  const Arg arg{"period", *period};
  check_dtype(arg, {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kInt, at::kLong});
  if (period->dim() > 1 || period->sym_numel() != 1) check_shape(arg, {dimensions});
  if (!is_number(*period)) check_device(arg, like);
  return with_three_axes(period->to(like.tensor.device(), type).expand({dimensions}));
}

Tensor displacements(const Tensor& points, const Tensor& queries, const Tensor& index,
                     const Tensor& row_splits) {
  return segments::call::gather(points, index) -
         segments::call::segment_expand(queries, row_splits, index.sym_size(0));
}

Tensor periods_crossed(const Tensor& displacement, const Tensor& period) {
  const Tensor lengths = period.detach();
  return displacement.detach().div(lengths).round().masked_fill(lengths.eq(0), 0);
}

}  // namespace torch_ops::neighbors
