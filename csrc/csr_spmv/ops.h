// The two operators of which all products and their gradients are made.
#pragma once

#include "common/call.h"

namespace torch_ops::csr_spmv {

// The arguments of _csr_product: A x or, if `transposed`, A^T x, where A has `columns` columns.
struct CsrProduct {
  Tensor crow_indices;
  Tensor col_indices;
  Tensor values;
  Tensor x;
  c10::SymInt columns;
  bool transposed = false;
  bool planned = false;   // the structure is used again: it is checked once, and its transpose kept
  bool constant = false;  // as `fixed`, and the values too, so their transposed order is kept
  bool check = false;     // unless planned, whether bad structure raises
  bool fixed = false;     // the structure never changes, so it is encoded for the device
  OptionalTensor bias = std::nullopt;  // added to a product with a vector

  auto fields() {
    return std::tie(crow_indices, col_indices, values, x, columns, transposed, planned, constant,
                    check, fixed, bias);
  }
  bool is_fixed() const { return planned && (fixed || constant); }
};

namespace call {

Tensor product(CsrProduct p);

// The entries of by_row by_column^T at the structure's positions.
Tensor sddmm(const Tensor& crow_indices, const Tensor& col_indices, const Tensor& by_row,
             const Tensor& by_column, bool planned, bool fixed);

}  // namespace call
}  // namespace torch_ops::csr_spmv
