#include "neighbors/space.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

namespace torch_ops::neighbors {

int check_dimensions(Arg positions, const char* count) {
  for (int dimensions = 3; positions.tensor.dim() == 2 && dimensions > 0; --dimensions) {
    if (positions.tensor.sym_size(1) == dimensions) return dimensions;
  }
  TORCH_CHECK(false, positions.name, " must have shape [", count, ", 3], [", count, ", 2] or [",
              count, ", 1], got invalid shape ", positions.tensor.sym_sizes());
}

void refuse_position(const char* name, const Tensor& positions, int64_t row) {
  const auto at = [&](int axis) { return positions[row][axis].item<double>(); };
  TORCH_CHECK(row == kNoFault, name, " must be finite, but ", name, "[", row, "] is (", at(0), ", ",
              at(1), ", ", at(2), ")");
}

Tensor with_three_axes(const Tensor& tensor, double value) {
  if (tensor.sym_size(-1) == 3) return tensor;
  return at::constant_pad_nd_symint(tensor, {0, 3 - tensor.sym_size(-1)}, value);
}

void check_period(const Tensor& period, int dimensions, CloudSplits clouds, Arg like) {
  const auto& [splits_name, row_splits] = clouds;
  if (period.dim() != 2) return check_shape({"period", period}, {dimensions});
  TORCH_CHECK(row_splits, "period must have shape [", dimensions, "], got invalid shape ",
              period.sym_sizes(), ". A period for each cloud needs the clouds' row splits");
  check_shape({"period", period}, {check_row_splits({splits_name, *row_splits}, like), dimensions});
}

OptionalTensor full_period(const OptionalTensor& period, int dimensions, CloudSplits clouds,
                           Arg like, at::ScalarType type) {
  if (!period) return std::nullopt;
  const Arg arg{"period", *period};
  check_dtype(arg, {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kInt, at::kLong});
  const bool is_one = period->dim() < 2 && period->sym_numel() == 1;
  if (!is_one) check_period(*period, dimensions, clouds, like);
  if (!is_number(*period)) check_device(arg, like);
  const Tensor lengths = period->to(like.tensor.device(), type);
  return with_three_axes(is_one ? lengths.expand({dimensions}) : lengths);
}

Tensor differences(const segments::Edges& edges, const Tensor& points, const Tensor& queries) {
  return edges.of_columns(points) - edges.of_rows(queries);
}

Boxes::Boxes(const segments::Edges& edges, Tensor period, const OptionalTensor& queries_row_splits)
    : rows_(edges), period_(std::move(period)) {
  if (period_.dim() == 2 && queries_row_splits)
    rows_.row_splits = segments::edges_of(*queries_row_splits, {}).of_columns(edges.row_splits);
  lengths_ = by_edge(period_.masked_fill(period_.isinf(), 0));
}

Tensor Boxes::by_edge(const Tensor& values) const {
  if (period_.dim() == 2) return rows_.of_rows(values);
  // Broadcasting would add the spare room's gradients to the period's.
  return rows_.spare ? rows_.of_rows(values.expand_symint({rows_.row_splits.sym_size(0) - 1, -1}))
                     : values;
}

Tensor Boxes::sum(const Tensor& values) const {
  return period_.dim() == 2 ? rows_.sum_by_row(values) : rows_.sum(values);
}

Tensor Boxes::crossed(const Tensor& differences) const {
  const Tensor lengths = lengths_.detach();
  return differences.detach().div(lengths).round().masked_fill(lengths.eq(0), 0);
}

Tensor Boxes::nearest_image(const Tensor& differences, const Tensor& crossed) const {
  return differences - crossed * lengths_;
}

}  // namespace torch_ops::neighbors
