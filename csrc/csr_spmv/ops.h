// The two operators of which all products and their gradients are made.
#pragma once

#include "common/host.h"

namespace torch_ops::csr_spmv::call {

// A x or, if `transposed`, A^T x, where A has `columns` columns.
//   planned:  the structure is used again, so a plan is kept with it.
//   constant: the values never change, so their transposed order may be kept too.
//   check:    without a plan, whether bad structure raises.
Tensor csr_product(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& values,
                   const Tensor& x, c10::SymInt columns, bool transposed, bool planned,
                   bool constant, bool check);

// The entries of by_row by_column^T at the structure's positions.
Tensor csr_sample(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& by_row,
                  const Tensor& by_column, bool planned);

}  // namespace torch_ops::csr_spmv::call
