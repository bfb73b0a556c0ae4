// What is kept from one product to the next.
//
// It hangs on the tensors that it was made from, as their BackendMeta, and dies with them. So
// pickles, state dicts and saved models hold plain CSR, and a copy plans again when first used.
#pragma once

#include <memory>

#include "common/host.h"
#include "csr_spmv/kernels.h"

namespace torch_ops::csr_spmv {

// A CSR structure. The tensors are contiguous.
struct Structure {
  Tensor crow_indices;
  Tensor col_indices;
  int64_t columns = 0;

  Lists lists() const { return lists_of(col_indices, crow_indices, columns); }

  // Raises at the first bad position. It waits for the GPU, and so does nothing under graph
  // capture.
  void check() const;
};

// The transposed structure, and the old position of each of its entries.
struct Transpose {
  Structure structure;
  Tensor order;

  explicit Transpose(const Structure& original);
  Tensor reorder(const Tensor& values) const;
};

// A layout and its memory.
struct Plan {
  Layout layout;
  std::vector<Tensor> memory;

  explicit Plan(const Structure& checked);
};

struct TransposePlan {
  Transpose transpose;
  Plan plan;

  explicit TransposePlan(const Structure& checked)
      : transpose(checked), plan(transpose.structure) {}
};

// These check and plan on the first call with the same, unchanged tensors. That waits for the
// device, so under graph capture they return null instead.
std::shared_ptr<const Plan> find_plan(const Structure& structure);
std::shared_ptr<const TransposePlan> find_transpose_plan(const Structure& structure);

// plan.transpose.reorder(values), kept with values that never change. It does not wait.
Tensor find_reordered(const std::shared_ptr<const TransposePlan>& plan, const Tensor& values);

}  // namespace torch_ops::csr_spmv
