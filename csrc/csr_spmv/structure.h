// A CSR structure, and what is kept for it from one product to the next: see derived.h.
#pragma once

#include "common/derived.h"
#include "csr_spmv/kernels.h"

namespace torch_ops::csr_spmv {

// The tensors are contiguous.
struct Structure {
  Tensor crow_indices;
  Tensor col_indices;
  int64_t columns = 0;

  Lists lists() const { return lists_of(col_indices, crow_indices, columns); }

  // Raises at the first bad position. It waits for the GPU, and so does nothing under graph
  // capture.
  void check() const;

  // The same, unless it has passed before and torch has counted no write since. Kernels still trust
  // nothing in it.
  void check_once() const;
};

// The transposed structure, and the old position of each of its entries.
struct Transpose {
  Structure structure;
  Tensor order;

  // `is_reused` keeps it, and verifies it at each use.
  static Transpose of(const Structure& original, bool is_reused);

  Tensor reorder(const Tensor& values) const;
};

// A structure that never changes, or its transpose, encoded for the device.
struct Encoded : Derived {
  Layout layout;
  Transpose transpose;  // undefined unless it is of the transpose
};

// Checks and encodes on the first call. Under graph capture it is null for tensors that it has not
// met before, since those may be a compiler's copies, which each replay fills anew.
std::shared_ptr<const Encoded> find_encoded(const Structure& fixed, bool transposed);

// encoded.transpose.reorder(values), kept with values that never change. It does not wait.
Tensor find_reordered(const std::shared_ptr<const Encoded>& encoded, const Tensor& values);

}  // namespace torch_ops::csr_spmv
