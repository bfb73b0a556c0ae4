// The ragged-array operators, for the other families to build on.
#pragma once

#include <string_view>

#include "common/host.h"

namespace torch_ops::segments {

// Dispatcher calls: differentiable to any order, repeatable, and traceable. Axes after the first
// are carried along.
namespace call {

// [E, ...] -> [rows, ...]
Tensor segment_reduce(const Tensor& values, const Tensor& row_splits, std::string_view reduce,
                      bool check);
inline Tensor segment_sum(const Tensor& values, const Tensor& row_splits) {
  return segment_reduce(values, row_splits, "sum", false);
}
// Its adjoint: each entry gets the value of its row.
Tensor segment_expand(const Tensor& values, const Tensor& row_splits, c10::SymInt entries);

// [N, ...] -> [E, ...]: values[index]
Tensor gather(const Tensor& values, const Tensor& index);
// Its adjoint.
Tensor scatter_sum(const Tensor& values, const Tensor& index, c10::SymInt columns);

}  // namespace call

// The rest is for use inside CPU and CUDA kernels, on contiguous tensors.

// Raise on the first bad position. They wait for the GPU, and so do nothing during graph capture.
void check_splits_data(const char* name, const Tensor& row_splits, int64_t entries);
struct ListNames {
  const char* row_splits = "row_splits";
  const char* index = "index";
  const char* columns = "points";
};
void check_lists_data(const Tensor& index, const Tensor& row_splits, int64_t columns,
                      const ListNames& names = {});

}  // namespace torch_ops::segments
