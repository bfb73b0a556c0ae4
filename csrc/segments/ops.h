// The ragged-array operators, for the other families to build on.
#pragma once

#include <string_view>

#include "common/host.h"

namespace torch_ops::segments {

// A list's edges, and the ways between values by edge, [E, ...], and by row or column. They are
// dispatcher calls: differentiable to any order, repeatable, and traceable.
//
// With `spare`, the entries past the last row are spare room: see RowSplits. They are read by no
// sum, and written as zeros.
struct Edges {
  Tensor index;  // only the columns need it
  Tensor row_splits;
  c10::SymInt size;
  bool spare;

  Tensor sum_by_row(const Tensor& values) const;
  Tensor of_rows(const Tensor& values) const;  // its adjoint
  Tensor mean_by_row(const Tensor& values) const;

  Tensor sum_by_column(const Tensor& values, c10::SymInt columns) const;
  Tensor of_columns(const Tensor& values) const;  // its adjoint: values[index]

  // A row that lacks an edge makes it NaN.
  Tensor sum(const Tensor& values) const { return (spare ? sum_by_row(values) : values).sum(0); }

  // A vector of values, with zeros in the spare room.
  Tensor cleared(const Tensor& values) const;

  // For a list with spare room, a flag on the device: whether it lacks edges.
  Tensor is_incomplete() const { return row_splits[-1].lt(0).logical_or(row_splits[-1].gt(size)); }
};

inline Edges edges_of(const Tensor& index, const Tensor& row_splits, bool spare = false) {
  return {index, row_splits, index.sym_size(0), spare};
}

// The rest is for use inside CPU and CUDA kernels, on contiguous tensors.

// See SpareParams.
void clear_spare_room(const Tensor& values, const Tensor& row_splits);
// The same for contiguous floats that depend on all entries.
void poison_if_incomplete(const Tensor& values, const Tensor& row_splits, int64_t entries);

// Raise on the first bad position. They wait for the GPU, and so do nothing during graph capture.
void check_splits_data(const char* name, const Tensor& row_splits, int64_t entries,
                       bool spare = false);
struct ListNames {
  const char* row_splits = "row_splits";
  const char* index = "index";
  const char* columns = "points";
};
void check_lists_data(const Tensor& index, const Tensor& row_splits, int64_t columns,
                      const ListNames& names = {}, bool spare = false);

}  // namespace torch_ops::segments
